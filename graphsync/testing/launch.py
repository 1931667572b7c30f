"""Starts the processes that run tests, keeps them for the next test, and judges their reports."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from graphsync.cluster import addresses
from graphsync.cluster.layout import Layout, Task
from graphsync.cluster.mpirun import find_mpirun
from graphsync.testing.protocol import DUMP_STACKS, Order, Report
from graphsync.util.base_errors import SetupError

_START_SECS = 180
_AFTER_FAILURE_SECS = 3  # How long the other tasks get to report, once one has failed.
_MOST_KEPT = 5
# A TensorFlow server cannot be stopped: each leaves about 40 MB and 100 threads behind.
_MOST_GROWTH_BYTES = 600 << 20
_TASK = [sys.executable, "-u", "-c", "from graphsync.testing import worker; worker.main()"]

_kept: dict[tuple[int, bool], TaskProcesses] = {}
_owner = os.getpid()


class TaskProcesses:
    """The processes of one job, which are kept for further tests of the same size."""

    def __init__(self, count: int, mpi: bool) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="graphsync-"))
        self.connections: dict[int, Connection] = {}
        self._pids: dict[int, int] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._count, self._mpi = count, mpi
        self._read_so_far = 0
        self._first_bytes = 0

    def start(self) -> None:
        task = [*_TASK, str(self.folder)]
        if self._mpi:
            commands = [find_mpirun().command(self._count) + task]
        else:
            commands = [[*task, str(position)] for position in range(self._count)]
        env = dict(os.environ, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
        with socket.socket(socket.AF_UNIX) as listener, open(self.folder / "log", "ab") as log:
            listener.bind(str(self.folder / "socket"))
            listener.listen(self._count)
            for command in commands:
                self._processes.append(
                    subprocess.Popen(
                        command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                    )
                )
            deadline = time.monotonic() + _START_SECS
            while len(self.connections) < self._count:
                if select.select([listener], [], [], 0.1)[0]:
                    connection = Connection(listener.accept()[0].detach())
                    position, pid = connection.recv()
                    if position in self.connections:
                        raise SetupError("mpirun and mpi4py come from different MPIs")
                    self.connections[position], self._pids[position] = connection, pid
                elif not self.is_alive() or time.monotonic() > deadline:
                    raise SetupError(f"the test's processes did not start:\n{self.new_output()}")

    def is_alive(self) -> bool:
        return all(process.poll() is None for process in self._processes)

    def has_grown(self) -> bool:
        """Whether a task holds much more memory than when this was first asked."""
        try:
            resident = max(psutil.Process(pid).memory_info().rss for pid in self._pids.values())
        except psutil.Error:
            return False
        self._first_bytes = self._first_bytes or resident
        return resident - self._first_bytes > _MOST_GROWTH_BYTES

    def new_output(self) -> str:
        with open(self.folder / "log", "rb") as log:
            log.seek(self._read_so_far)
            data = log.read()
        self._read_so_far += len(data)
        return data.replace(b"\0", b"").decode(errors="replace")

    def stack(self, position: int) -> str:
        path = self.folder / f"stack-{position}"
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pids[position], DUMP_STACKS)
        text, deadline = "", time.monotonic() + 3
        while time.monotonic() < deadline:
            time.sleep(0.1)
            before, text = text, path.read_text()
            if text and text == before:
                break
        # The test's own thread is the oldest, which faulthandler lists last.
        threads = reversed(text.strip().split("\n\n"))
        return "\n\n".join(threads) or "It has died, or does not answer."

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()  # A task exits when it sees this.
        for process in self._processes:
            if len(self.connections) < self._count:
                process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                for pid in self._pids.values():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                process.kill()
                process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


@atexit.register
def close_all() -> None:
    while _kept and os.getpid() == _owner:
        _kept.popitem()[1].close()


@functools.lru_cache(maxsize=None)
def _has_mpirun() -> bool:
    try:
        find_mpirun()
    except SetupError:
        return False
    return True


def run(order: Order, workers: int, ps: int, mpi: bool | None, timeout_secs: float | None) -> None:
    """Raises what the test's own process should: an AssertionError, a SkipTest or nothing."""
    mpi = _has_mpirun() if mpi is None else mpi
    tasks = Layout.numbered(0, workers + ps, ps).tasks
    key = (len(tasks), mpi)
    launch = _kept.pop(key, None)
    with contextlib.ExitStack() as cleanup:
        if launch is not None and not launch.is_alive():
            launch.close()
            launch = None
        if launch is None:
            if len(_kept) >= _MOST_KEPT:
                _kept.pop(next(iter(_kept))).close()
            launch = TaskProcesses(*key)
        cleanup.callback(launch.close)
        if not launch.connections:
            launch.start()
        skip = _run_once(launch, order, tasks, mpi, timeout_secs)
        if (skip is None or skip.everywhere) and not launch.has_grown():
            cleanup.pop_all()
            _kept[key] = launch
    if skip is not None:
        raise unittest.SkipTest(skip.reason)


class _Skip:
    def __init__(self, reason: str, everywhere: bool) -> None:
        self.reason, self.everywhere = reason, everywhere


def _run_once(
    launch: TaskProcesses, order: Order, tasks: list[Task], mpi: bool, timeout_secs: float | None
) -> _Skip | None:
    with contextlib.ExitStack() as held:
        shared_dir = held.enter_context(tempfile.TemporaryDirectory(dir=launch.folder))
        cluster: dict[str, list[str]] = {}
        if not mpi:
            for task in tasks:
                port = held.enter_context(addresses.reserve_port()).getsockname()[1]
                cluster.setdefault(task.job, []).append(f"127.0.0.1:{port}")
        for position, task in enumerate(tasks):
            options = dict(order.options)
            if not mpi:
                options.update(cluster=cluster, job_name=task.job, task_index=task.number)
            launch.connections[position].send(
                order._replace(options=options, shared_dir=shared_dir)
            )
        reports = _collect(launch, timeout_secs)
        failures = {p: r.failure for p, r in sorted(reports.items()) if r.failure is not None}
        if len(reports) < len(tasks) and not failures:
            stacks = [
                f"--- {task} ---\n" + ("It had finished.\n" if p in reports else launch.stack(p))
                for p, task in enumerate(tasks)
            ]
            raise AssertionError(
                f"timed out after {timeout_secs:g} s\n" + "\n".join(stacks) + _tail(launch)
            )
    # Failures that only echo another task's end say nothing new.
    causes = {p: text for p, text in failures.items() if not _is_echo(text)}
    skips = [report.skip for report in reports.values() if report.skip is not None]
    if causes or (failures and not skips):
        shown = [f"--- {tasks[p]} failed ---\n{text}" for p, text in (causes or failures).items()]
        raise AssertionError("\n".join(shown) + _tail(launch))
    sys.stdout.write(launch.new_output())
    return _Skip(skips[0], not failures) if skips else None


def _collect(launch: TaskProcesses, timeout_secs: float | None) -> dict[int, Report]:
    reports: dict[int, Report] = {}
    deadline = time.monotonic() + (timeout_secs or float("inf"))
    pending: dict[Any, int] = {c: position for position, c in launch.connections.items()}
    while pending and time.monotonic() < deadline:
        for ready in wait(list(pending), 0.2):
            position = pending.pop(ready)
            try:
                reports[position] = launch.connections[position].recv()
            except (EOFError, OSError):
                reports[position] = Report("Its process ended.")
            if reports[position].failure is not None:
                deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECS)
    return reports


def _is_echo(text: str) -> bool:
    return any(
        mark in text and "AssertionError" not in text
        for mark in ("PeerFailedError: the test failed on", "PeerFinishedError: ")
    )


def _tail(launch: TaskProcesses) -> str:
    output = launch.new_output()[-4000:]
    return f"\n--- output ---\n{output}" if output.strip() else ""
