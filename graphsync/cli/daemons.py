"""Starts a daemon on each host, through mpirun, and keeps in touch with them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import queue
import secrets
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

from graphsync.cli import supervisor
from graphsync.cli.command import Commands
from graphsync.restarts import daemon

HERE = ""  # This host, in a job that names none.
_PING_SECS, _SILENT_SECS, _STARTING_SECS = 0.5, 10, 60
LOST = "lost"


class News(NamedTuple):
    host: str
    kind: str
    details: list[Any]


class Daemon:
    def __init__(self, host: str, number: int, process: Any, news: queue.Queue[Any]) -> None:
        self.host, self.number, self.process = host, number, process
        self.is_up = self.is_preloading = False
        self.commits: dict[int, Any] = {}  # The version under each key.
        self.answered = self.ended = -1  # The last ping that it has answered, and launch ended.
        self.pings: collections.deque[tuple[int, float]] = collections.deque()  # Unanswered.
        self.last_words: collections.deque[str] = collections.deque(maxlen=12)
        os.set_blocking(process.stdin.fileno(), False)
        threading.Thread(target=self._read, args=(news,), daemon=True).start()

    def _read(self, news: queue.Queue[Any]) -> None:
        with self.process.stdout as output:
            for line in output:
                text, mark, message = line.decode(errors="replace").partition(daemon.MARK)
                if mark:
                    with contextlib.suppress(ValueError):
                        news.put((self, *json.loads(message)))
                elif text.strip("-\n \0"):
                    self.last_words.append(text.strip())
        news.put((self, LOST, "its daemon has ended"))

    def tell(self, *order: Any) -> None:
        with contextlib.suppress(OSError):  # Its silence will show.
            self.process.stdin.write(json.dumps(order).encode() + b"\n")

    def close(self) -> threading.Thread:
        """Ends the daemon by closing its input. The commits that it holds go with it."""

        def wait() -> None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
            self.process.terminate()
            supervisor.kill_if_running(self.process, 3)

        self.process.stdin.close()
        waiting = threading.Thread(target=wait)
        waiting.start()
        return waiting


class Daemons:
    def __init__(self, commands: Commands) -> None:
        self.job = secrets.token_hex(8)
        self.on: dict[str, Daemon] = {}
        self.is_patient = False  # Then a silent host is not taken for lost.
        self._commands = commands
        self._news: queue.Queue[Any] = queue.Queue()
        self._numbers, self._pings = itertools.count(), itertools.count()
        self._imports: dict[str, Any] | None = None
        self._pinged_at = 0.0

    def __enter__(self) -> Daemons:
        return self

    def __exit__(self, *_: object) -> None:
        for waiting in [each.close() for each in self.on.values()]:
            waiting.join()

    def up(self) -> dict[str, Daemon]:
        return {host: each for host, each in self.on.items() if each.is_up}

    def start(self, host: str) -> None:
        number = next(self._numbers)
        command = [sys.executable, "-m", daemon.__name__, self.job, str(number)]
        if host != HERE:
            command = self._commands.for_program(command, 1, {host: 1})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = supervisor.start(command, self._commands.settings, bufsize=0, **pipes)
        self.on[host] = Daemon(host, number, process, self._news)
        self._preload(self.on[host])
        self.ping()

    def close(self, host: str) -> None:
        self.on.pop(host).close()

    def tell(self, *order: Any) -> None:
        for each in self.on.values():
            each.tell(*order)

    def ping(self) -> int:
        number, self._pinged_at = next(self._pings), time.monotonic()
        for each in self.on.values():
            each.pings.append((number, self._pinged_at))
            each.tell("ping", number)
        return number

    def _preload(self, each: Daemon) -> None:
        if self._imports is not None:
            each.is_preloading = True
            each.tell("preload", self._imports)

    def listen(self, secs: float) -> list[News]:
        """Waits so long for the first news. It returns what is not its own business."""
        heard = []
        with contextlib.suppress(queue.Empty):
            heard.append(self._news.get(timeout=secs))
            while True:
                heard.append(self._news.get_nowait())
        found = [news for each in heard for news in self._take(*each)]
        now = time.monotonic()
        if not self.is_patient:
            for each in list(self.on.values()):
                limit = _SILENT_SECS if each.is_up else _STARTING_SECS
                # By the count too, as this process may have been suspended.
                if len(each.pings) > limit / _PING_SECS / 2 and now - each.pings[0][1] > limit:
                    found += self._take(each, LOST, f"it has not answered for {limit} s")
        if now - self._pinged_at > _PING_SECS:
            self.ping()
        return found

    def _take(self, each: Daemon, kind: str, *details: Any) -> list[News]:
        if self.on.get(each.host) is not each:
            return []
        if kind == "pong":
            each.is_up, each.answered = True, details[0]
            while each.pings and each.pings[0][0] <= each.answered:
                each.pings.popleft()
        elif kind == "preloaded":
            each.is_preloading = False
        elif kind == "ended":
            each.ended = details[0]
        elif kind == "imports" and self._imports is None:
            self._imports = details[0]
            for other in self.on.values():
                self._preload(other)
        elif kind == "commits":
            each.commits = dict(details[0])
        elif kind == LOST:
            self.close(each.host)
            said = "" if each.is_up else " ".join(each.last_words)[-600:]
            details = (f"{details[0]} ({said})" if said else details[0], each.is_up)
        return [News(each.host, kind, list(details))]
