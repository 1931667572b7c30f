"""Keeps a launch for each contender, asleep until its turn.

In one process they would share a heap, and with it each other's luck in page faults. One after
another they would meet different spells of a noisy machine.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

_ANSWER_SECS = 900


@contextlib.contextmanager
def team(command: Sequence[str], ranks: int, **environment: str) -> Iterator[Callable[[Any], Any]]:
    """Runs `command` with an address added. Gives a function that puts a request to all ranks."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "socket"))
        listener.listen(ranks)
        listener.settimeout(1)
        process = subprocess.Popen(
            [*command, listener.getsockname()],
            env=dict(os.environ, TF_CPP_MIN_LOG_LEVEL="3", **environment),
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context((folder / "log").open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        members: list[Connection] = []

        def fail() -> None:
            sys.exit(f"{' '.join(command)} failed:\n{(folder / 'log').read_text()[-4000:]}")

        def ask(request: Any) -> Any:
            while len(members) < ranks and process.poll() is None:
                with contextlib.suppress(socket.timeout):
                    members.append(stack.enter_context(Connection(listener.accept()[0].detach())))
            with contextlib.suppress(EOFError, ConnectionError):
                for job in members:
                    job.send(request)
                if len(members) == ranks and all(job.poll(_ANSWER_SECS) for job in members):
                    answers = [job.recv() for job in members]
                    return answers[0]
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)  # For its last words.
            return fail()

        yield ask
        for job in members:
            job.send(None)
        if process.wait(_ANSWER_SECS):
            fail()


def serve(address: str, answer: Callable[[Any], Any]) -> None:
    """For each rank of a team."""
    with Client(address) as driver:
        for request in iter(driver.recv, None):
            driver.send(answer(request))
