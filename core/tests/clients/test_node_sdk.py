"""Runs the tests of Couchbase's Node SDK, against two nodes with TLS."""

import json
import os
import subprocess
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from nodes import DEADLINE_SECONDS, ENVIRONMENT, node, seqfeed, until


class NodeSdk(unittest.TestCase):
    def test_the_node_sdk_passes_its_tests(self) -> None:
        stack = ExitStack()
        self.addCleanup(stack.close)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        chain, key = os.path.join(folder, "chain.pem"), os.path.join(folder, "key.pem")
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
            " -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [*request.split(), "-out", chain, "-keyout", key], check=True, capture_output=True
        )
        stack.enter_context(mock.patch.dict(ENVIRONMENT, SEQFEED_TLS_CA=chain))
        shared = ["--partitions=8", f"--tls-cert={chain}", f"--tls-key={key}"]
        a = stack.enter_context(node(*shared, "--name=a", "--collection=orders"))
        b = stack.enter_context(node(*shared, "--name=b", f"--replica-of={a}"))
        seqfeed("topology", a, "a", "b")

        def is_replicated() -> bool:
            partitions = json.loads(seqfeed("status", b, "--json"))["partitions"]
            return all(partition["streaming"] for partition in partitions)

        until(is_replicated)
        subprocess.run(
            ["node", "--test", Path(__file__).with_name("node_sdk.test.js")],
            env={**ENVIRONMENT, "NODE_A": a, "NODE_B": b},
            check=True,
            timeout=DEADLINE_SECONDS,
        )
