"""Runs mpirun, and passes signals on so that the job has time to save."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from typing import Any, Callable, Mapping, Sequence

from graphsync.cli import task
from graphsync.cli.messages import say
from graphsync.cluster.mpirun import Mpirun

AFTER_FAILURE_SECS = 10
_RELAYS = dict.fromkeys(
    ["OMPI_MCA_ess_base_forward_signals", "PRTE_MCA_ess_base_forward_signals"],
    ",".join(number.name for number in (*task.RELAYED_AS.values(), *task.WARNINGS)),
)


def start(
    command: Sequence[str], settings: Mapping[str, str], **options: Any
) -> subprocess.Popen[Any]:
    """Starts a process in a session of its own, so that Ctrl-C reaches it only through us."""
    return subprocess.Popen(
        command,
        env={**os.environ, **_RELAYS, **settings},
        start_new_session=True,
        preexec_fn=lambda: task.end_with_parent(signal.SIGTERM),
        **options,
    )


def kill_if_running(process: subprocess.Popen[bytes], after_secs: float) -> bool:
    """Kills the process unless it ends within `after_secs`.

    mpirun waits for a host that it cannot reach, for as long as TCP keeps trying.
    """
    try:
        process.wait(after_secs)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return True
    return False


class Supervisor:
    def __init__(self, mpirun: Mpirun) -> None:
        self.signalled = 0  # The first signal that has asked for the end.
        self._warnings: set[int] = set()
        self._mpirun = mpirun
        self._process: subprocess.Popen[bytes] | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *task.WARNINGS):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._forward)

    def has_caused(self, status: int) -> bool:
        return bool(self.signalled) or status - 128 in self._warnings

    def launch(
        self,
        command: Sequence[str],
        settings: Mapping[str, str],
        watch: Callable[[], Any] = lambda: time.sleep(0.1),
        stderr: int | None = None,
    ) -> subprocess.Popen[bytes]:
        """Returns when mpirun has ended, or a task has failed, or `watch` has seen enough."""
        with tempfile.TemporaryDirectory(prefix="graphsync-") as folder:
            flag = os.path.join(folder, "failed")
            settings = {**settings, task.FAILURE_FLAG: flag}
            self._process = process = start(command, settings, stderr=stderr)
            if self.signalled:
                process.terminate()
            while process.poll() is None and not os.path.exists(flag) and not watch():
                pass
        return process

    def wait(self, process: subprocess.Popen[bytes]) -> int:
        if kill_if_running(process, AFTER_FAILURE_SECS):
            say("a task has failed and mpirun has not ended; killing it")
        return task.shell_status(process.returncode)

    def _forward(self, number: int, _: Any) -> None:
        if number in task.WARNINGS:
            self._warnings.add(number)
        else:
            is_first, self.signalled = not self.signalled, self.signalled or number
            number = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            if is_first and self._mpirun.vendor == "Open MPI":
                number = task.RELAYED_AS[number]
        if self._process is not None:
            self._process.send_signal(number)
