"""Runs the script that says which hosts a job may use."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from typing import IO

from graphsync.cli import hosts
from graphsync.cli.messages import say
from graphsync.util.base_errors import SetupError

_EVERY_SECS, _LONGEST_SECS = 1, 20
_MOST_BYTES = 1 << 20


def command_of(text: str) -> list[str]:
    """A file's path, or a program and its arguments. No shell reads the text."""
    words = [text]
    if not os.path.isfile(os.path.expanduser(text)):
        with contextlib.suppress(ValueError):
            words = shlex.split(text) or words
    path = os.path.expanduser(words[0])
    found = os.path.abspath(path) if os.path.isfile(path) else shutil.which(path)
    if found is None:
        raise SetupError(f"there is no discovery script {text!r} in {os.getcwd()} or on PATH")
    if not os.access(found, os.X_OK):
        raise SetupError(f"the discovery script cannot be run: chmod +x {shlex.quote(found)}")
    return ["sh", "-c", 'exec "$@"', "sh", found, *words[1:]]  # A script may have no #! line.


class Discovery:
    """Asks the user's discovery script which hosts the job may use.

    Inside a `with`, it runs the script every second. `slots` is its last good answer.
    """

    def __init__(self, text: str, slots_per_host: int) -> None:
        self.slots: dict[str, int] = {}
        self._command, self._slots_per_host = command_of(text), slots_per_host
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Discovery:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._kill()

    def _repeat(self) -> None:
        problem = None
        while not self._has_ended.is_set():
            try:
                self.slots = self.ask()
                if problem is not None:
                    say("the discovery script works again")
                problem = None
            except (SetupError, OSError) as error:
                if str(error) != problem and not self._has_ended.is_set():
                    say(f"{error}. " + ("Its last list stands" if self.slots else "Trying on"))
                problem = str(error)
            self._has_ended.wait(_EVERY_SECS)

    def ask(self) -> dict[str, int]:
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            status = self._run(out, errors)
            output = os.pread(out.fileno(), _MOST_BYTES, 0)
            last_words = os.pread(errors.fileno(), _MOST_BYTES, 0)[-300:].decode(errors="replace")
        if status:
            raise SetupError(
                f"the discovery script has exited with {status}: {last_words.strip()!r}"
            )
        slots = hosts.from_bytes(output, "the discovery script's output", adds_repeats=False)
        counts = {h: self._slots_per_host if n is None else n for h, n in slots.items()}
        return {host: count for host, count in counts.items() if count}

    def _run(self, out: IO[bytes], errors: IO[bytes]) -> int:
        """Runs the script, with its output in these files.

        A pipe would stay open in whatever the script leaves running.
        """
        self._process = process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
            start_new_session=True,
        )
        began = time.monotonic()
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
                if max(os.fstat(file.fileno()).st_size for file in (out, errors)) > _MOST_BYTES:
                    raise SetupError("the discovery script has printed more than 1 MB")
                if process.returncode is not None:
                    return process.returncode
                if time.monotonic() - began > _LONGEST_SECS:
                    raise SetupError(f"the discovery script has hung for {_LONGEST_SECS} s")
        finally:
            self._kill()
            process.wait()

    def _kill(self) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
