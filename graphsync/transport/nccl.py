"""Moves buffers between GPUs through NCCL.

NCCL pairs operations by launch order alone and checks no sizes, so all workers must submit the
same launches in the same order. The engine sees to that.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
import time
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from graphsync.transport import cuda, libnccl
from graphsync.transport.cuda import GpuError
from graphsync.transport.launch_queue import FUSION_BUFFER_BYTES, Work, queue_of
from graphsync.util import fusion

FUSE_BYTES = 4 << 20  # Smaller buffers are copied into the fusion buffer, and reduced as one.
_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_BYTE = libnccl.TYPES["uint8"][0]
_END_SECS = 5


class Buffer(NamedTuple):
    """Device memory that holds a worker's values, and other memory for the results."""

    source: int
    result: int
    nbytes: int  # Of the source.
    dtype: str


class Submission(NamedTuple):
    """Collectives for a communicator to enqueue.

    It is kept until the GPU has done with it, so whatever `enqueue` refers to stays alive.
    """

    enqueue: Callable[[Communicator], None]  # Calls the communicator's collectives.
    ready: cuda.Event | None  # When the buffers may be used.
    on_done: Callable[[Exception | None], None]


class Communicator:
    """An NCCL communicator, with its stream.

    It connects in the background, and then sets `connected`, or else `failure`.
    """

    def __init__(self, gpu: cuda.Gpu, rank: int, size: int, unique_id: bytes) -> None:
        self.gpu, self.rank, self.size = gpu, rank, size
        self.connected = threading.Event()
        self.failure: Exception | None = None
        self._comm = ctypes.c_void_p()
        self._lock = threading.Lock()
        self._pending: collections.deque[Submission] = collections.deque()
        self._progress_at = 0.0
        self._calling = threading.Lock()  # Aborting frees the communicator.
        self._closing = threading.Lock()
        self._has_ended = threading.Event()
        name = "graphsync-nccl-connect"
        threading.Thread(target=self._connect, args=(unique_id,), name=name, daemon=True).start()

    def submit(self, launch: Submission) -> None:
        """Queues collectives. The communicator must be connected."""
        with self._lock:
            if self.failure is None:
                if not self._pending:
                    self._progress_at = time.monotonic()
                self._pending.append(launch)
                steps = (functools.partial(step, launch) for step in (self._enqueue, self._finish))
                return self._queue.put(Work(*steps))
        launch.on_done(self.failure)

    def stalled_secs(self) -> float:
        """How long the oldest launch has been the oldest. Raises if NCCL has met an error."""
        if not self._pending:
            return 0
        if self._calling.acquire(blocking=False):
            try:
                if self.failure is None:
                    libnccl.is_busy(self._comm, "a transfer of NCCL's")
            finally:
                self._calling.release()
        return time.monotonic() - self._progress_at

    def close(self, error: Exception | None = None) -> None:
        """Ends the communicator.

        With an error, or with launches under way, it aborts them. Any thread may call it.
        """
        with self._closing:
            with self._lock:
                is_open = not self.failure
                abandoned, self._pending = self._pending, collections.deque()
                self.failure = self.failure or error or GpuError("NCCL has been shut down")
            if is_open:
                how = "ncclCommAbort" if error or abandoned else "ncclCommDestroy"
                # Either may wait for a peer.
                ending = threading.Thread(target=self._end, args=(how,), daemon=True)
                ending.start()
                ending.join(_END_SECS)
            for launch in abandoned:
                launch.on_done(self.failure)

    # The collectives, for `Submission.enqueue`.

    def check(self) -> None:
        """Runs a small checked collective.

        From 2.22 on, NCCL makes its connections in the first that needs them.
        """
        gpu, start = self.gpu, self._queue.fusion_buffer
        gpu.upload(start, np.array([self.rank + 1], np.uint32))
        code, found = libnccl.TYPES["uint32"][0], np.empty(1 + self.size, np.uint32)
        with self._group() as call:
            call("ncclAllReduce", start, start + 4, 1, code, libnccl.OPS["sum"])
        with self._group() as call:
            call("ncclAllGather", start, start + 8, 1, code)
        gpu.download(found, start + 4)
        given = list(range(1, self.size + 1))
        if found.tolist() != [sum(given), *given]:
            raise GpuError("NCCL has given wrong results in a trial")

    def allreduce(self, buffers: Sequence[Buffer], op: str) -> None:
        for fused, whole in _plan(buffers, self._queue.fusion_buffer):
            for buffer, address in fused:
                self.gpu.copy(address, buffer.source, buffer.nbytes)
            with self._group() as call:
                for source, result, nbytes, dtype in whole:
                    code, itemsize = libnccl.TYPES[_COMPLEX.get(dtype, dtype)]
                    call("ncclAllReduce", source, result, nbytes // itemsize, code, libnccl.OPS[op])
            for buffer, address in fused:
                self.gpu.copy(buffer.result, address, buffer.nbytes)

    def broadcast(self, buffers: Sequence[Buffer], root: int) -> None:
        for source, result, nbytes, _ in buffers:
            if nbytes:
                with self._group() as call:
                    call("ncclBroadcast", source, result, nbytes, _BYTE, root)

    def allgather(self, buffers: Sequence[Buffer], sizes: Sequence[Sequence[int]]) -> None:
        """`sizes` has for each buffer the bytes that each worker gives."""
        for (source, result, _, _), parts in zip(buffers, sizes):
            with self._group() as call:
                if min(parts) == max(parts) > 0:
                    call("ncclAllGather", source, result, parts[0], _BYTE)
                    continue
                for rank, nbytes in enumerate(parts):
                    if nbytes:
                        given = source if rank == self.rank else result
                        call("ncclBroadcast", given, result, nbytes, _BYTE, rank)
                        result += nbytes

    def reducescatter(
        self, buffers: Sequence[Buffer], op: str, sizes: Sequence[Sequence[int]]
    ) -> None:
        """`sizes` has for each buffer the bytes that each worker gets."""
        for (source, result, _, dtype), parts in zip(buffers, sizes):
            code, itemsize = libnccl.TYPES[_COMPLEX.get(dtype, dtype)]
            how = code, libnccl.OPS[op]
            with self._group() as call:
                if min(parts) == max(parts) > 0:
                    call("ncclReduceScatter", source, result, parts[0] // itemsize, *how)
                    continue
                for rank, nbytes in enumerate(parts):
                    if nbytes:
                        call("ncclReduce", source, result, nbytes // itemsize, *how, rank)
                        source += nbytes

    def alltoall(self, buffer: Buffer, sent: Sequence[int], received: Sequence[int]) -> None:
        """`sent` and `received` give the number of bytes for each worker."""
        source, result = buffer[:2]
        with self._group() as call:
            for rank, (giving, taking) in enumerate(zip(sent, received)):
                if giving:
                    call("ncclSend", source, giving, _BYTE, rank)
                if taking:
                    call("ncclRecv", result, taking, _BYTE, rank)
                source, result = source + giving, result + taking

    @contextlib.contextmanager
    def _group(self) -> Iterator[Callable[..., None]]:
        """Makes one launch of the NCCL calls inside."""
        with self._calling:
            if self.failure is not None:
                raise self.failure
            libnccl.call("ncclGroupStart")
            try:
                yield lambda *given: libnccl.call(*given, self._comm, self.gpu.stream)
            finally:
                libnccl.call("ncclGroupEnd")
            self._wait_while_busy("a launch of NCCL's")

    def _wait_while_busy(self, what: str) -> None:
        """Waits until NCCL has finished the call.

        Until then its kernel may not be on the stream.
        """
        began = time.monotonic()
        while libnccl.is_busy(self._comm, what):
            if self.failure is not None:
                raise self.failure
            time.sleep(min(0.01, (time.monotonic() - began) / 8))

    def _connect(self, unique_id: bytes) -> None:
        try:
            with self._calling, self.gpu.current():
                self._queue = queue_of(self.gpu)
                self.gpu = self._queue.gpu
                libnccl.start_communicator(self._comm, self.size, unique_id, self.rank)
                self._wait_while_busy("ncclCommInitRank")
            self.connected.set()
        except Exception as error:
            self.close(error)
        # From 2.19 to 2.25, a communicator that was started without blocking keeps a pointer into
        # the storage of the thread that started it.
        self._has_ended.wait()

    def _enqueue(self, launch: Submission) -> None:
        if self.failure is None:
            self.gpu.wait_for(launch.ready)
            launch.enqueue(self)

    def _finish(self, launch: Submission, error: Exception | None) -> None:
        if error is not None:
            return self.close(error)
        with self._lock:
            if self.failure is not None:
                return
            self._progress_at = time.monotonic()
            self._pending.popleft()
        launch.on_done(None)

    def _end(self, how: str) -> None:
        # NCCL forbids this while a call is under way. Before 2.14 that may be for ever, and the
        # communicator then ends with the process.
        with self._calling, contextlib.suppress(GpuError), self.gpu.current():
            if self._comm:
                libnccl.call(how, self._comm)
        self._has_ended.set()


def _plan(buffers: Sequence[Buffer], start: int) -> Iterator[tuple[list[Any], list[Buffer]]]:
    """Groups the buffers into launches.

    For each launch: the buffers to fuse, each with its address; and the buffers to reduce.
    """
    buffers = [buffer for buffer in buffers if buffer.nbytes]
    groups = fusion.groups([(buffer.dtype, buffer.nbytes) for buffer in buffers], FUSE_BYTES)
    whole = [buffers[group[0]] for group in groups if len(group) == 1]
    fused: list[tuple[Buffer, int]] = []
    end = start
    for members in ([buffers[index] for index in group] for group in groups if len(group) > 1):
        dtype = members[0].dtype
        begin = end = end + -end % 256
        for buffer in members:
            if end + buffer.nbytes > start + FUSION_BUFFER_BYTES:
                if end > begin:
                    whole.append(Buffer(begin, begin, end - begin, dtype))
                yield fused, whole
                fused, whole, begin, end = [], [], start, start
            fused.append((buffer, end))
            end += buffer.nbytes
        whole.append(Buffer(begin, begin, end - begin, dtype))
    yield fused, whole
