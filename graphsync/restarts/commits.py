"""Makes a commit on the chief, gives it to every host's daemon, and finds it after a restart.

A commit is a run of pickles in a file that has no name and lives in memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import pickle
import platform
import time
from typing import IO, Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np

from graphsync.cluster import host_daemon
from graphsync.compat import tf
from graphsync.ops.allgather import gather_from_active
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.broadcast import Broadcast, blank
from graphsync.ops.lowering import lower
from graphsync.restarts import forkserver
from graphsync.runtime.job import Job

KIND = "commit"
_PIECE_BYTES = 16 << 20
_SHARE_OF_TIME, _LEAST_SECS = 0.01, 1.0
_ASKING_SECS = 0.1  # How often the chief may ask its daemon whether the job is to move.
_USUAL_BYTES_A_SECOND = 4e8
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # Python 3.7 has no call for it.
_keys, _counts = itertools.count(), itertools.count()


def are_kept(job: Job) -> bool:
    """Whether commits are kept.

    The workers must be all that was launched, and so hold all of the job's state.
    """
    launch = host_daemon.current_launch()
    return launch is not None and job.launched and job.group.size() == launch.processes


class Agreement(NamedTuple):
    """What all workers know after `agree`."""

    are_all_here: bool  # If not, some have joined.
    is_ending: bool  # For a signal, or for another size.
    is_due: bool
    note: float  # The chief's.


class Commits:
    """The commits of one State or session.

    A script makes those in the same order at every launch.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._group, self._key = job, job.group, next(_keys)
        hosts = [job.infos[rank].host for rank in self._group.ranks]
        self._is_first_on_host = hosts.index(hosts[self._group.rank()]) == self._group.rank()
        self._has_other_hosts = len(set(hosts)) > 1
        self._due_at = self._asks_at = 0.0
        self._is_resized = self._is_stopped = False
        if self._group.is_chief:
            _describe_imports()

    def _gather(self, value: Any) -> list[Any]:
        return [each for (each,) in gather_from_active(self._group, (value,), KIND, KIND)]

    @contextlib.contextmanager
    def newest(self) -> Iterator[Iterator[Any] | None]:
        """Opens the newest commit of the earlier launches.

        The chief gets its records, and the others get none.
        """
        version, files = host_daemon.ask("get", self._key) if self._is_first_on_host else (None, [])
        with contextlib.ExitStack() as opened:
            held: list[Any] = [opened.enter_context(open(file, "rb")) for file in files]
            versions = [each or () for each in self._gather(version)]
            root = versions.index(max(versions))
            if root:
                is_root = self._group.rank() == root
                held = held if is_root else [opened.enter_context(_new_file())]
                self._copy(held[0], root, self._group.is_chief)
            if not any(versions):
                yield None
            else:
                yield _records(held[0]) if self._group.is_chief else iter(())

    def agree(self, note: float = 0.0) -> Agreement:
        """One small all-reduce, to which a worker that has joined gives zeros."""
        job, now = self._job, time.monotonic()
        mine = np.array([1, job.stop is not None, 0, 0, 0], np.float64)
        if self._group.is_chief:
            if now > self._asks_at:
                self._asks_at = now + _ASKING_SECS
                self._is_resized = bool(host_daemon.ask("is_resized")[0])
            mine[2:] = self._is_resized, now >= self._due_at, note
        (sums,) = lower.now(Allreduce(self._group, "sum", None, KIND), [mine], key=KIND)
        here, self._is_stopped, self._is_resized, is_due, note = sums.tolist()
        if self._is_stopped:
            for stop in self._gather(job.stop and job.stop.encode()):
                job.hear_of_stop(stop)
        is_ending = bool(self._is_resized or self._is_stopped)
        return Agreement(here == self._group.size(), is_ending, bool(is_due), note)

    def commit(self, read: Callable[[], Iterable[Any]], is_new: bool = True) -> None:
        """Has the chief `read` the state, and gives that to every host.

        All workers call it together.
        Unless it `is_new`, it only spreads the state that this launch starts from.
        """
        began = time.monotonic()
        with _new_file() as file:
            if self._group.is_chief:
                for record in read():
                    pickle.dump(record, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
            if self._has_other_hosts:
                self._copy(file, 0, self._is_first_on_host)
            if self._is_first_on_host:
                host_daemon.ask("put", self._key, next(_counts), is_new, files=[file.fileno()])
            # The first has TensorFlow's set-up in it, and says little of the later ones.
            secs = time.monotonic() - began if is_new else file.tell() / _USUAL_BYTES_A_SECOND
        self._gather(None)  # Every host has it now.
        self._due_at = time.monotonic() + max(_LEAST_SECS, secs / _SHARE_OF_TIME)

    def exit_if_resized(self) -> None:
        """Ends the process after a commit, if the job is to change its size."""
        if self._is_resized and not self._is_stopped:
            tf.summary.FileWriterCache.clear()  # This closes the event files.
            self._job.exit_in_order(host_daemon.RESIZED, host_daemon.STOPPED)

    def _copy(self, file: IO[bytes], root: int, keeps: bool) -> None:
        is_root = self._group.rank() == root
        size = self._gather(os.fstat(file.fileno()).st_size)[root]
        for at in range(0, size, _PIECE_BYTES):
            piece = blank(np.uint8, [min(_PIECE_BYTES, size - at)])
            if is_root:
                piece = np.frombuffer(os.pread(file.fileno(), piece.size, at), np.uint8)
            (piece,) = lower.now(Broadcast(self._group, root, KIND), [piece])
            if keeps and not is_root:
                file.write(piece.data)
        file.flush()


@functools.lru_cache(maxsize=None)
def _describe_imports() -> None:
    host_daemon.ask("imports", forkserver.describe_imports())


def _new_file() -> IO[bytes]:
    """A file in memory, with no name. /dev/shm would do, but has only 64 MB in a container."""
    libc, close_on_exec = ctypes.CDLL(None, use_errno=True), 1
    file = libc.syscall(_MEMFD_CREATE[platform.machine()], b"graphsync-commit", close_on_exec)
    if file < 0:
        raise OSError(ctypes.get_errno(), "cannot make a file in memory for the commit")
    os.fchmod(file, 0o600)
    return open(file, "w+b")


def _records(file: IO[bytes]) -> Iterator[Any]:
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    while file.tell() < size:
        yield pickle.load(file)
