"""Moves buffers between GPUs through NCCL, on a stream and a thread of its own.

NCCL pairs operations by launch order alone and checks no sizes, so all workers must submit the
same launches in the same order. The engine sees to that.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
import time
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from graphsync.transport import cuda, libnccl
from graphsync.transport.cuda import GpuError
from graphsync.util import fusion

# Buffers below the first size are copied into one block of the second, and reduced as one.
FUSE_BYTES, FUSION_BUFFER_BYTES = 4 << 20, 24 << 20
_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_BYTE = libnccl.TYPES["uint8"][0]
_END_SECS = 5


class Buffer(NamedTuple):
    """Device memory that holds a worker's values, and other memory for the results."""

    source: int
    result: int
    nbytes: int  # Of the source.
    dtype: str


class Launch(NamedTuple):
    """It is kept until the GPU has done with it, so whatever `enqueue` refers to stays alive."""

    enqueue: Callable[[Communicator], None]  # Calls the communicator's collectives.
    ready: cuda.Event | None  # When the buffers may be used.
    on_done: Callable[[Exception | None], None]


class Communicator:
    """It connects in the background. Until `connected` is set, `failure` may still be set."""

    def __init__(self, gpu: cuda.Gpu, rank: int, size: int, unique_id: bytes) -> None:
        self.gpu, self.rank, self.size = gpu, rank, size
        self.connected = threading.Event()
        self.failure: Exception | None = None
        self._comm = ctypes.c_void_p()
        self._fusion_buffer = 0
        self._changed = threading.Condition()
        self._pending: collections.deque[Launch] = collections.deque()
        self._progress_at = 0.0
        self._calling = threading.Lock()  # Aborting frees the communicator.
        self._closing = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, args=(unique_id,), name="graphsync-nccl", daemon=True
        )
        self._thread.start()

    def submit(self, launch: Launch) -> None:
        with self._changed:
            if self.failure is None:
                if not self._pending:
                    self._progress_at = time.monotonic()
                self._pending.append(launch)
                return self._changed.notify()
        launch.on_done(self.failure)

    def stalled_secs(self) -> float:
        """How long the oldest launch has been the oldest. Raises if NCCL has met an error."""
        if not self._pending:
            return 0
        if self._calling.acquire(blocking=False):
            try:
                status = ctypes.c_int()
                if self.failure is None:
                    libnccl.call("ncclCommGetAsyncError", self._comm, ctypes.byref(status))
                libnccl.check("a transfer of NCCL's", status.value)
            finally:
                self._calling.release()
        return time.monotonic() - self._progress_at

    def close(self, error: Exception | None = None) -> None:
        """With an error, or with launches under way, it aborts them. Any thread may call it."""
        with self._closing:
            with self._changed:
                abandoned, self._pending = self._pending, collections.deque()
                self.failure = self.failure or error or GpuError("NCCL has been shut down")
                self._changed.notify()
            if self.connected.is_set() and self._comm:
                how = "ncclCommAbort" if error or abandoned else "ncclCommDestroy"
                # Either may wait for a peer.
                ending = threading.Thread(target=self._end, args=(how,), daemon=True)
                ending.start()
                ending.join(_END_SECS)
            for launch in abandoned:
                launch.on_done(self.failure)

    # The collectives, for `Launch.enqueue`.

    def allreduce(self, buffers: Sequence[Buffer], op: str) -> None:
        for fused, whole in _plan(buffers, self._fusion_buffer):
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
        """Both have the bytes for each worker."""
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
        """NCCL makes one launch of the calls inside."""
        with self._calling:
            if self.failure is not None:
                raise self.failure
            libnccl.call("ncclGroupStart")
            try:
                yield lambda *given: libnccl.call(*given, self._comm, self.gpu.stream)
            finally:
                libnccl.call("ncclGroupEnd")

    def _run(self, unique_id: bytes) -> None:
        try:
            with self.gpu.current():
                identifier = libnccl.UniqueId.from_buffer_copy(unique_id)
                comm = ctypes.byref(self._comm)
                libnccl.call("ncclCommInitRank", comm, self.size, identifier, self.rank)
                self._fusion_buffer = cuda.get(
                    ctypes.c_uint64, "cuMemAlloc_v2", FUSION_BUFFER_BYTES
                )
                self.connected.set()
                while self._run_pending():
                    pass
                cuda.call("cuMemFree_v2", self._fusion_buffer)
        except Exception as error:
            self.close(error)

    def _run_pending(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self.failure is not None)
            launches = list(self._pending)
        try:
            ends = []
            for launch in launches:
                self.gpu.wait_for(launch.ready)
                launch.enqueue(self)
                ends.append(cuda.Event(self.gpu.stream))
            for end in ends:
                # The host waits, and not TensorFlow's stream. So the backward pass goes on, and
                # what an aborted launch leaves behind is never used.
                end.synchronize()
                with self._changed:
                    if self.failure is not None:
                        break
                    self._progress_at = time.monotonic()
                    self._pending.popleft()
                launches.pop(0).on_done(None)
        except Exception as error:
            self.close(error)
        if launches:  # The stream may still be using their buffers.
            cuda.call("cuStreamSynchronize", self.gpu.stream)
        return self.failure is None

    def _end(self, how: str) -> None:
        is_idle = self._calling.acquire(timeout=1)  # If not, a call is waiting for a peer.
        comm, self._comm = self._comm, ctypes.c_void_p()
        with contextlib.suppress(GpuError), self.gpu.current():
            libnccl.call(how, comm)
        if is_idle:
            self._calling.release()


def _plan(buffers: Sequence[Buffer], start: int) -> Iterator[tuple[list[Any], list[Buffer]]]:
    """For each launch: the buffers to fuse, each with its address; and the buffers to reduce."""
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
                yield fused, whole + [Buffer(begin, begin, end - begin, dtype)] * (end > begin)
                fused, whole, begin, end = [], [], start, start
            fused.append((buffer, end))
            end += buffer.nbytes
        whole.append(Buffer(begin, begin, end - begin, dtype))
    yield fused, whole
