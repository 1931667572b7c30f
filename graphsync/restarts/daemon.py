"""python -m graphsync.restarts.daemon JOB NUMBER: one on each host, for as long as the job lasts.

It keeps the commits, tells `graphsync run` how tasks end, and ends them when told to. Its orders
come on standard input and its news goes to standard output, so mpirun carries both between hosts.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import Any, Callable, Sequence

from graphsync.cluster import host_daemon
from graphsync.cluster.host_daemon import Channel

MARK = "graphsync-daemon:"  # mpirun and ssh may print lines of their own.
MOST_KEYS = 4  # A script may open any number of sessions, one after another.
_SILENCE_SECS = 300  # With no order for so long, `graphsync run` is out of reach.
_ENDING_SECS = 30


class Daemon:
    def __init__(self, address: str, tell: Callable[..., None]) -> None:
        self._address, self._tell = address, tell
        self._changed = threading.Condition()
        self._commits: dict[int, tuple[Any, int]] = {}  # By key: a version, and a file in memory.
        self._tasks: dict[Channel, int] = {}  # With the number of its launch.
        self._launch = 0  # The earlier ones have ended.
        self._resized: int | None = None  # The launch that is to end at its next commit.
        self._forkserver: subprocess.Popen[bytes] | None = None
        self._listener = host_daemon.listen(address)
        _in_background(self._accept)

    # For `graphsync run`.

    def ping(self, number: int) -> None:
        self._tell("pong", number)

    def resize(self, launch: int | None) -> None:
        self._resized = launch

    def end(self, launch: int) -> None:
        with self._changed:
            self._launch = launch + 1
            for channel in self._tasks:
                with contextlib.suppress(OSError):
                    channel.send("end")
        _in_background(self._wait_for_tasks, launch)

    def _wait_for_tasks(self, launch: int) -> None:
        """Reports when a launch's tasks have gone. Until then they hold memory, on the GPUs too."""
        with self._changed:
            self._changed.wait_for(
                lambda: all(number > launch for number in self._tasks.values()), _ENDING_SECS
            )
        self._tell("ended", launch)

    def preload(self, imports: dict[str, Any]) -> None:
        with host_daemon.listen(self._address + "-fork") as listener:
            self._forkserver = process = subprocess.Popen(
                [
                    imports["executable"],
                    "-m",
                    "graphsync.restarts.forkserver",
                    str(listener.fileno()),
                ],
                env={**os.environ, **imports["variables"]},
                stdin=subprocess.PIPE,  # It exits when this closes.
                stdout=subprocess.PIPE,  # It closes this when it is ready.
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
        _in_background(self._wait_for_imports, process, imports)

    def _wait_for_imports(self, process: Any, imports: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # Other users could read a command line.
            process.stdin.write(json.dumps(imports).encode() + b"\n")
            process.stdin.flush()
        process.stdout.read()
        self._tell("preloaded")

    # For the tasks.

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                _in_background(self._serve, Channel(self._listener.accept()[0]))

    def _serve(self, channel: Channel) -> None:
        with contextlib.suppress(OSError), contextlib.closing(channel):
            (launch, kind, *details), files = channel.receive()
            if kind == "task":
                return self._watch(channel, launch)
            with self._changed:
                if launch >= self._launch:
                    answer, sent = getattr(self, "_on_" + kind)(launch, *details, *files)
                    channel.send(answer, files=sent)
                    return
            for file in files:
                os.close(file)

    def _watch(self, channel: Channel, launch: int) -> None:
        with self._changed:
            if launch < self._launch:
                return channel.send("end")
            channel.send("start", self._forkserver and self._address + "-fork")
            self._tasks[channel] = launch
        ending = host_daemon.KILLED, 128 + signal.SIGKILL
        with contextlib.suppress(OSError):
            ending = channel.receive(None)[0]
        self._tell("gone", launch, *ending)
        with self._changed:
            del self._tasks[channel]
            self._changed.notify_all()

    def _on_report(self, launch: int, how: str, status: int) -> tuple[bool, Sequence[int]]:
        self._tell("report", launch, how, status)
        return True, ()

    def _on_imports(self, launch: int, imports: dict[str, Any]) -> tuple[bool, Sequence[int]]:
        self._tell("imports", imports)
        return True, ()

    def _on_is_resized(self, launch: int) -> tuple[bool, Sequence[int]]:
        return launch == self._resized, ()

    def _on_get(self, launch: int, key: int) -> tuple[object, Sequence[int]]:
        version, file = self._commits.get(key, (None, None))
        return version, [] if file is None else [file]

    def _on_put(
        self, launch: int, key: int, count: int, is_new: bool, file: int
    ) -> tuple[bool, Sequence[int]]:
        """Keeps a commit. The file is whole by now, and takes the place of the last in one step."""
        if key in self._commits:
            os.close(self._commits[key][1])
        self._commits[key] = (launch, count), file
        if len(self._commits) > MOST_KEYS:
            os.close(self._commits.pop(min(self._commits))[1])
        self._tell("commits", [(key, each[0]) for key, each in self._commits.items()], is_new)
        return True, ()


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # The tasks' last commit is still to come.
    writing = threading.Lock()
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()

    def tell(*news: object) -> None:
        with writing, contextlib.suppress(OSError):
            print(MARK + json.dumps(news), flush=True)

    def read() -> None:
        with contextlib.suppress(OSError):
            for line in sys.stdin:
                orders.put(line)
        orders.put("")

    daemon = Daemon(host_daemon.address_of(sys.argv[1], int(sys.argv[2])), tell)
    _in_background(read)
    with contextlib.suppress(queue.Empty):
        for line in iter(lambda: orders.get(timeout=_SILENCE_SECS), ""):
            name, *arguments = json.loads(line)
            getattr(daemon, name)(*arguments)
    daemon.end(sys.maxsize)
    os._exit(0)


if __name__ == "__main__":
    main()
