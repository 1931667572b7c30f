"""The one thread and stream on which all of a GPU's NCCL communicators launch.

NCCL's kernels wait for their peers. So where ranks share several communicators, its manual wants
the same order of launches on all of them.
"""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
from typing import Callable, NamedTuple

from graphsync.transport import cuda

FUSION_BUFFER_BYTES = 24 << 20


class Work(NamedTuple):
    enqueue: Callable[[], None]
    on_done: Callable[[Exception | None], None]  # Once the stream is past it.


class LaunchQueue:
    def __init__(self, context: int) -> None:
        self.gpu = cuda.Gpu(context)
        with self.gpu.current():
            self.fusion_buffer = cuda.get(ctypes.c_uint64, "cuMemAlloc_v2", FUSION_BUFFER_BYTES)
        self._waiting: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self.put = self._waiting.put
        threading.Thread(target=self._run, name="graphsync-nccl", daemon=True).start()

    def _run(self) -> None:
        with self.gpu.current():
            while True:
                self._run_waiting()

    def _run_waiting(self) -> None:
        batch = [self._waiting.get()]
        while not self._waiting.empty():
            batch.append(self._waiting.get())
        launched = []
        for work in batch:
            try:
                work.enqueue()
                launched.append((work, cuda.Event(self.gpu.stream)))
            except Exception as error:
                work.on_done(error)
        # The host waits, and not TensorFlow's stream. So the backward pass goes on, and what an
        # aborted launch leaves behind is never used.
        for work, end in launched:
            try:
                end.synchronize()
            except cuda.GpuError as error:
                work.on_done(error)
            else:
                work.on_done(None)
        if len(launched) < len(batch):  # The stream may be using the buffers that `batch` keeps.
            with contextlib.suppress(cuda.GpuError):
                cuda.call("cuStreamSynchronize", self.gpu.stream)


_queues: dict[int, LaunchQueue] = {}
_lock = threading.Lock()


def queue_of(gpu: cuda.Gpu) -> LaunchQueue:
    with _lock:
        if gpu.context not in _queues:
            _queues[gpu.context] = LaunchQueue(gpu.context)
        return _queues[gpu.context]
