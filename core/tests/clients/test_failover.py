"""Couchbase's Python SDK against three nodes on etcd, of which one is killed."""

import json
import time
import unittest
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from couchbase import exceptions
from couchbase.auth import PasswordAuthenticator
from couchbase.cluster import Cluster
from couchbase.options import ClusterOptions

from nodes import DEADLINE_SECONDS, PASSWORD, USER, etcd, node_process, seqfeed, until

PARTITIONS = 8
INTERRUPTIONS = (
    exceptions.AmbiguousTimeoutException,
    exceptions.UnAmbiguousTimeoutException,
    exceptions.RequestCanceledException,
)


def repeating(request: Callable[..., Any], *arguments: object) -> Any:
    """The SDK holds a request for a node that it is reconnecting to until its timeout, even once
    it has a new map. So an application must repeat that request."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while True:
        try:
            return request(*arguments)
        except INTERRUPTIONS:
            if time.monotonic() > deadline:
                raise


def cluster_status(address: str) -> Any:
    return json.loads(seqfeed("status", address, "--json"))["cluster"]


class Failover(unittest.TestCase):
    def test_the_sdk_writes_through_the_loss_of_the_only_node_that_it_was_given(self) -> None:
        stack = ExitStack()
        self.addCleanup(stack.close)
        url = stack.enter_context(etcd())
        shared = [f"--etcd={url}", "--cluster=test", f"--partitions={PARTITIONS}"]
        (a, doomed), (b, _), (c, _) = (
            stack.enter_context(node_process(*shared, f"--name={name}", f"--lease={lease}"))
            for name, lease in [("a", "2s"), ("b", "1h"), ("c", "1h")]
        )
        until(lambda: not any(cluster_status(address)["problems"] for address in (a, b, c)))

        options = ClusterOptions(PasswordAuthenticator(USER, PASSWORD))
        cluster = Cluster(f"couchbase://{a}", options)
        stack.callback(cluster.close)
        documents = cluster.bucket("default").default_collection()

        def write(number: int) -> int:
            result = repeating(documents.upsert, f"key{number}", number)
            return int(result.mutation_token().partition_id)

        everywhere = set(range(PARTITIONS))
        self.assertEqual({write(number) for number in range(40)}, everywhere)
        self.assertIn("a", {it["active"] for it in cluster_status(b)["partitions"]})
        doomed.kill()
        doomed.wait()
        self.assertEqual({write(number) for number in range(40, 80)}, everywhere)

        self.assertEqual({it["active"] for it in cluster_status(b)["partitions"]}, {"b", "c"})
        for number in range(80):
            self.assertEqual(repeating(documents.get, f"key{number}").content_as[int], number)
