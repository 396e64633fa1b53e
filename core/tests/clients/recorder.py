"""Records connections as a proxy, which unlike a capture needs no privileges, and has tshark read them."""

import selectors
import socket
import socketserver
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nodes import DEADLINE_SECONDS

# Whether each piece came from the client, and its bytes.
Conversation = list[tuple[bool, bytes]]


@contextmanager
def recording(address: str) -> Iterator[tuple[str, list[Conversation]]]:
    """Listens on the node's own port at another loopback host, so that a client which
    follows the cluster config comes back here. Gives that address, and what passes."""
    host, port = address.split(":")
    conversations: list[Conversation] = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            pieces: Conversation = []
            conversations.append(pieces)
            with (
                socket.create_connection((host, int(port))) as node,
                selectors.DefaultSelector() as ends,
            ):
                ends.register(self.request, selectors.EVENT_READ, (self.request, node))
                ends.register(node, selectors.EVENT_READ, (node, self.request))
                while True:
                    for end, _ in ends.select():
                        source, sink = end.data
                        try:
                            if not (piece := source.recv(16_000)):
                                return
                            pieces.append((sink is node, piece))
                            sink.sendall(piece)
                        except ConnectionError:
                            return

    with socketserver.ThreadingTCPServer(("127.0.0.2", int(port)), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.2:{port}", conversations
        finally:
            proxy.shutdown()


def dissect(conversations: list[Conversation], fields: list[str]) -> dict[str, list[str]]:
    """Every value that tshark finds for each field."""

    def run(*command: str | Path) -> str:
        return subprocess.run(
            command, check=True, capture_output=True, text=True, timeout=DEADLINE_SECONDS
        ).stdout

    with tempfile.TemporaryDirectory() as folder:
        text, whole = Path(folder, "dump.txt"), Path(folder, "all.pcapng")
        parts = [Path(folder, f"{number}.pcapng") for number in range(len(conversations))]
        for number, pieces in enumerate(conversations):
            lines = (
                f"{'I' if asks else 'O'} 000000 {piece.hex(' ')}\n" for asks, piece in pieces[:]
            )
            text.write_text("".join(lines))
            run("text2pcap", "-D", "-T", f"{40_000 + number},11210", text, parts[number])
        run("mergecap", "-a", "-w", whole, *parts)
        wanted = [argument for field in fields for argument in ("-e", field)]
        rows = [
            line.split("\t")
            for line in run(
                "tshark", "-r", whole, "-T", "fields", "-E", "aggregator=|", *wanted
            ).splitlines()
        ]
    return {
        field: [value for row in rows for value in row[column].split("|") if value]
        for column, field in enumerate(fields)
    }
