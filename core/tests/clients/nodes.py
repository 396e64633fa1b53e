"""Real nodes, and the command that talks to them. SEQFEED names the program."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

USER = "admin"
PASSWORD = "correct horse"
DEADLINE_SECONDS = 120

_PROGRAM = os.environ["SEQFEED"]
_ENVIRONMENT = {**os.environ, "SEQFEED_USER": USER, "SEQFEED_PASSWORD": PASSWORD}


def seqfeed(*arguments: str) -> str:
    return subprocess.check_output(
        [_PROGRAM, *arguments], env=_ENVIRONMENT, text=True, timeout=DEADLINE_SECONDS
    )


def changes(address: str, position: str) -> list[dict[str, Any]]:
    lines = seqfeed("tail", address, "--to-now", "--position", position)
    return [json.loads(line) for line in lines.splitlines()]


@contextmanager
def node(*options: str) -> Iterator[str]:
    """Gives its address."""
    with tempfile.TemporaryDirectory() as data:
        command = [_PROGRAM, "serve", "--data", data, "--listen", "127.0.0.1:0", *options]
        with subprocess.Popen(
            command, env=_ENVIRONMENT, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                assert process.stdout is not None
                started = re.search(r" is listening on (\S+),", process.stdout.readline())
                assert started is not None, "the node did not start"
                yield started[1]
            finally:
                process.kill()
