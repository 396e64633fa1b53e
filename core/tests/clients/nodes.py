"""Real nodes, their etcd, and the command that talks to them. SEQFEED names the program."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

USER = "admin"
PASSWORD = "correct horse"
DEADLINE_SECONDS = 120

_PROGRAM = os.environ["SEQFEED"]
ENVIRONMENT = {**os.environ, "SEQFEED_USER": USER, "SEQFEED_PASSWORD": PASSWORD}


def until(is_met: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not is_met():
        assert time.monotonic() < deadline, "it never became so"
        time.sleep(0.1)


def seqfeed(*arguments: str) -> str:
    return subprocess.check_output(
        [_PROGRAM, *arguments], env=ENVIRONMENT, text=True, timeout=DEADLINE_SECONDS
    )


def changes(address: str, position: str) -> list[dict[str, Any]]:
    lines = seqfeed("tail", address, "--to-now", "--position", position)
    return [json.loads(line) for line in lines.splitlines()]


@contextmanager
def node_process(*options: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Gives its address and its process."""
    with tempfile.TemporaryDirectory() as data:
        command = [_PROGRAM, "serve", "--data", data, "--listen", "127.0.0.1:0", *options]
        with subprocess.Popen(
            command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                assert process.stdout is not None
                started = re.search(r" is listening on (\S+),", process.stdout.readline())
                assert started is not None, "the node did not start"
                yield started[1], process
            finally:
                process.kill()


@contextmanager
def node(*options: str) -> Iterator[str]:
    """Gives its address."""
    with node_process(*options) as (address, _):
        yield address


def _free_url() -> str:
    # Connections take their ports on 127.0.0.1, so one on this host stays free.
    with socket.create_server(("127.0.0.3", 0)) as listener:
        return f"http://127.0.0.3:{listener.getsockname()[1]}"


@contextmanager
def etcd() -> Iterator[str]:
    """Gives its URL at once, since nodes wait for it by themselves."""
    url, peer_url = _free_url(), _free_url()
    with tempfile.TemporaryDirectory() as data:
        command = [
            "etcd",
            "--name=only",
            f"--data-dir={data}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=only={peer_url}",
            "--logger=zap",
            "--log-level=error",
        ]
        # etcd would take settings from the environment. Release 3.4 needs this one on Arm.
        environment = {"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"}
        with subprocess.Popen(command, env=environment) as process:
            try:
                yield url
            finally:
                process.kill()
