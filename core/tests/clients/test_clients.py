"""Couchbase's Python SDK against two nodes, and Wireshark's reading of all that is said."""

import json
import tempfile
import unittest
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from couchbase import exceptions, subdocument
from couchbase.auth import PasswordAuthenticator
from couchbase.cluster import Cluster
from couchbase.durability import DurabilityLevel, ServerDurability
from couchbase.options import (
    ClusterOptions,
    ClusterTimeoutOptions,
    RemoveOptions,
    ReplaceOptions,
    UpsertOptions,
)

from nodes import DEADLINE_SECONDS, PASSWORD, USER, changes, node, seqfeed
from recorder import dissect, recording

PATIENCE = timedelta(seconds=DEADLINE_SECONDS / 2)
MAJORITY = ServerDurability(DurabilityLevel.MAJORITY)


class Clients(unittest.TestCase):
    def setUp(self) -> None:
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.a = self.stack.enter_context(node("--name", "a", "--collection", "orders"))
        self.recorded, self.conversations = self.stack.enter_context(recording(self.a))
        self.b = self.stack.enter_context(node("--name", "b", "--replica-of", self.recorded))
        seqfeed("topology", self.a, "a", "b")

    def connect(self, address: str, password: str = PASSWORD) -> Any:
        timeouts = ClusterTimeoutOptions(kv_timeout=PATIENCE, kv_durable_timeout=PATIENCE)
        options = ClusterOptions(PasswordAuthenticator(USER, password), timeout_options=timeouts)
        cluster = Cluster(f"couchbase://{address}", options)
        self.stack.callback(cluster.close)
        return cluster

    def test_tail_shows_exactly_the_sdks_changes_and_tshark_finds_nothing_malformed(self) -> None:
        bucket = self.connect(self.recorded).bucket("default")
        documents, orders = bucket.default_collection(), bucket.collection("orders")
        expected = []

        def note(result: Any, op: str, value: Any = None) -> None:
            token = result.mutation_token()
            expected.append((token.partition_id, token.sequence_number, op, result.key, value))

        long = {"text": "compressible " * 100}
        first = documents.upsert("hello", long)
        note(first, "put", long)
        read = documents.get("hello")
        self.assertEqual((read.content_as[dict], read.cas), (long, first.cas))
        note(documents.replace("hello", {"n": 2}, ReplaceOptions(cas=first.cas)), "put", {"n": 2})
        with self.assertRaises(exceptions.CasMismatchException):
            documents.replace("hello", {"n": 3}, ReplaceOptions(cas=first.cas))
        with self.assertRaises(exceptions.DocumentExistsException):
            documents.insert("hello", {"n": 3})
        with self.assertRaises(exceptions.UnsupportedOperation):
            documents.upsert("hello", {"n": 3}, UpsertOptions(expiry=timedelta(hours=1)))
        note(documents.remove("hello"), "delete")
        with self.assertRaises(exceptions.DocumentNotFoundException):
            documents.get("hello")
        note(orders.upsert("order", [1]), "put", [1])
        note(
            documents.upsert("durable", {"n": 4}, UpsertOptions(durability=MAJORITY)),
            "put",
            {"n": 4},
        )
        note(orders.remove("order", RemoveOptions(durability=MAJORITY)), "delete")

        lines = changes(self.a, f"{self.folder}/position")
        seen = [
            (
                line["partition"],
                line["seqno"],
                line["op"],
                line["key"],
                line["value"] and json.loads(line["value"]),
            )
            for line in lines
        ]
        self.assertCountEqual(seen, expected)

        seqfeed("move", self.recorded, self.b, "--partition", "528")
        fields = dissect(
            self.conversations, ["_ws.malformed", "couchbase.opcode", "couchbase.key.logical_key"]
        )
        self.assertEqual(fields["_ws.malformed"], [])
        documents_and_login = {0x00, 0x01, 0x04, 0x1F, 0x21, 0x22, 0xB5, 0xBB}
        replication = {0x50, 0x53, 0x55, 0x56, 0x57, 0x58, 0x5B, 0x5F, 0x60, 0x61, 0x62}
        opcodes = {int(opcode, 0) for opcode in fields["couchbase.opcode"]}
        self.assertEqual((documents_and_login | replication) - opcodes, set())
        self.assertIn("durable", fields["couchbase.key.logical_key"])

    def test_tshark_does_notice_a_malformed_frame(self) -> None:
        short_mutation = bytes.fromhex("8057 0000 04 00 0000 00000004") + bytes(16)
        self.assertNotEqual(
            dissect([[(False, short_mutation)]], ["_ws.malformed"])["_ws.malformed"], []
        )

    def test_the_sdk_follows_a_move(self) -> None:
        cluster = self.connect(self.a)
        cluster.wait_until_ready(PATIENCE)
        documents = cluster.bucket("default").default_collection()
        documents.upsert("hello", "before")
        with self.assertRaises(exceptions.UnsupportedOperation):
            documents.touch("hello", timedelta(hours=1))
        with self.assertRaises(exceptions.UnsupportedOperation):
            documents.binary().increment("hello")
        with self.assertRaises(exceptions.UnsupportedOperation):
            documents.lookup_in("hello", [subdocument.get("n")])
        seqfeed("move", self.a, self.b, "--partition", "528")
        self.assertEqual(documents.get("hello").content_as[str], "before")
        documents.upsert("hello", "after", UpsertOptions(durability=MAJORITY))
        self.assertEqual(seqfeed("get", self.b, "hello"), '"after"')

    def test_a_wrong_password_is_refused(self) -> None:
        with self.assertRaises(exceptions.AuthenticationException):
            self.connect(self.a, "wrong")
