"""For `cli/task.py`: starts the script by a fork where it can, and tells the daemon of its end."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import IO, Any, Callable, Sequence

from graphsync.cluster import host_daemon
from graphsync.restarts import forkserver

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_NEWS_SECS = 0.3


def watched() -> Watched | None:
    launch = host_daemon.current_launch()
    try:
        return None if launch is None else Watched(launch)
    except OSError:  # This host has no daemon.
        return None


class Watched:
    """This task's connection to its host's daemon, which may end it."""

    def __init__(self, launch: host_daemon.LaunchSpec) -> None:
        self.was_ended = False  # By the daemon.
        self.has_made_way = False  # For a launch of another size.
        self._channel = host_daemon.connect(launch)
        self._channel.send(launch.number, "task")
        order, *details = self._channel.receive()[0]
        if order == "end":
            os._exit(1)
        self._forkserver = details[0] if launch.number else None

    def start(self, program: Sequence[str], output: Any, start_afresh: Callable[[], Any]) -> Any:
        script, words = None, program[1:]
        # --auto has to see TensorFlow being imported, and a fork cannot take Python's own flags.
        if words[0] == "-m":
            is_plain = words[1:2] != ["graphsync.auto"]
        else:
            is_plain = not words[0].startswith("-")
        if self._forkserver and is_plain:
            with contextlib.suppress(OSError):
                script = _Forked(self._forkserver, words, output)
        script = script or start_afresh()
        threading.Thread(target=self._obey, args=(script,), daemon=True).start()
        return script

    def _obey(self, script: Any) -> None:
        with contextlib.suppress(OSError):
            self._channel.receive(None)
            self.was_ended = True
            script.send_signal(signal.SIGKILL)

    def report(self, returncode: int) -> bool:
        """Tells the daemon how the task has ended.

        Returns whether that was for a reason of its own.
        """
        self.has_made_way = returncode == host_daemon.RESIZED
        is_own = not (self.was_ended or self.has_made_way)
        with contextlib.suppress(OSError):
            if returncode < 0:
                self._channel.send(host_daemon.KILLED, 128 - returncode)
            else:
                self._channel.send(host_daemon.EXITED, returncode)
        if returncode > 0 and is_own:
            time.sleep(_NEWS_SECS)  # Once this process has exited, mpirun kills the other tasks.
        return is_own


class _Forked:
    """A forked task, with as much of a `subprocess.Popen` as is needed."""

    def __init__(self, address: str, words: Sequence[str], output: Any) -> None:
        files = {number: number for number in _inheritable()}
        if max(files, default=0) >= forkserver.MOST_DESCRIPTORS:
            raise OSError("the launcher has passed on a descriptor that a fork cannot be given")
        self._channel = host_daemon.connect_to(address)
        self.stdout: IO[bytes] | None = None
        self.stderr: IO[bytes] | None = None
        with contextlib.ExitStack() as ours:
            if output == subprocess.PIPE:
                (out, files[1]), (err, files[2]) = os.pipe(), os.pipe()
                self.stdout, self.stderr = open(out, "rb"), open(err, "rb")
                ours.callback(os.close, files[1])
                ours.callback(os.close, files[2])
            else:
                files[1] = files[2] = output.fileno()
            umask = os.umask(0o077)
            os.umask(umask)
            request = forkserver.Request(
                words, dict(os.environ), os.getcwd(), os.sched_getaffinity(0), umask, list(files)
            )
            self._channel.send(*request, files=list(files.values()))
            (self._pid,), _ = self._channel.receive(None)  # The imports may not have ended yet.
        self._has_ended = False
        for number in _PASSED_ON:  # It is outside the process group that launchers signal.
            signal.signal(number, lambda number, _: self.send_signal(number))

    def send_signal(self, number: int) -> None:
        if not self._has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def wait(self) -> int:
        try:
            return self._channel.receive(None)[0][0]
        except OSError:
            self.send_signal(signal.SIGKILL)
            return -signal.SIGKILL
        finally:
            self._has_ended = True


def _inheritable() -> list[int]:
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # That of the listing itself has been closed.
            if os.get_inheritable(number):
                found.append(number)
    return found
