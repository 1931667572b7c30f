"""Checks the NCCL transport alone, on every visible GPU. It needs one GPU, and no TensorFlow.

python -m graphsync.transport.nccl_check
"""

from __future__ import annotations

import ctypes
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from graphsync.transport import cuda, libnccl, nccl
from graphsync.transport.cuda import GpuError

_TIMEOUT_SECS = 120
_MEMORY_BYTES = 192 << 20
_REFERENCE: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
_DTYPES = [*(name for name in libnccl.TYPES if name != "bfloat16"), "complex64"]  # NumPy's.


class _Rank:
    """One GPU. A second stream stands for TensorFlow's, and is late with every input."""

    def __init__(self, communicator: nccl.Communicator) -> None:
        self._communicator, self._producer = communicator, cuda.Gpu(communicator.gpu.context)
        self._memory = self._free = cuda.get(ctypes.c_uint64, "cuMemAlloc_v2", _MEMORY_BYTES)

    def _allocate(self, nbytes: int) -> int:
        address, self._free = self._free, self._free + nbytes + -nbytes % 256
        return address

    def run(
        self,
        given: Sequence[np.ndarray],
        wanted: Sequence[np.ndarray],
        enqueue: Callable[..., None],
    ) -> bool:
        """Whether `enqueue(communicator, buffers)` turns what is given into what is wanted."""
        producer, self._free = self._producer, self._memory
        buffers, staged = [], []
        for value, result in zip(given, wanted):
            staged.append(self._allocate(value.nbytes))
            producer.upload(staged[-1], value)
            places = self._allocate(value.nbytes), self._allocate(result.nbytes)
            buffers.append(nccl.Buffer(*places, value.nbytes, value.dtype.name))
        busy = self._allocate(32 << 20)
        for _ in range(8):
            producer.copy(busy, busy + (16 << 20), 16 << 20)
        for buffer, address in zip(buffers, staged):
            producer.copy(buffer.source, address, buffer.nbytes)
        outcome: queue.Queue[Exception | None] = queue.Queue()
        ready = cuda.Event(producer.stream)
        self._communicator.submit(
            nccl.Submission(lambda c: enqueue(c, buffers), ready, outcome.put)
        )
        error = outcome.get(timeout=_TIMEOUT_SECS)
        if error is not None:
            raise error
        found = [np.empty_like(result) for result in wanted]
        for array, buffer in zip(found, buffers):
            producer.download(array, buffer.result)
        return all(np.allclose(*pair, rtol=2e-3, atol=0) for pair in zip(found, wanted))


def _cases(rank: int, size: int) -> Iterator[tuple[str, Any, Any, Callable[..., None]]]:
    """Each one's name, inputs, right results, and what to launch."""
    numbers = np.random.RandomState(0)

    def draw(length: int, dtype: str) -> np.ndarray:
        return numbers.randint(1, 8, (size, length)).astype(dtype)

    def allreduce(name: str, op: str, tables: Sequence[np.ndarray]) -> Any:
        wanted = [_REFERENCE[op](table, axis=0).astype(table.dtype) for table in tables]
        return name, [table[rank] for table in tables], wanted, lambda c, b: c.allreduce(b, op)

    yield "trial", [], [], lambda c, _: c.check()
    for op in _REFERENCE:
        kinds = {"sum": "iufc", "mean": "fc"}.get(op, "iuf")
        dtypes = [dtype for dtype in _DTYPES if np.dtype(dtype).kind in kinds]
        if op != "mean" or libnccl.version() >= libnccl.MEAN_AND_BFLOAT16_SINCE:
            tables = [draw(length, dtype) for dtype in dtypes for length in (0, 1, 1001)]
            yield allreduce(f"allreduce {op}", op, tables)
    lengths = [nccl.FUSE_BYTES // 4 + 1, *[nccl.FUSE_BYTES // 4 - 1] * 7, 3]
    yield allreduce("more than the fusion buffer", "sum", [draw(n, "float32") for n in lengths])
    table = draw(1001, "int16")
    yield "broadcast", [table[rank]], [table[-1]], lambda c, b: c.broadcast(b, size - 1)
    for name, rows in [("allgather", [5] * size), ("uneven allgather", range(size)[::-1])]:
        parts = [row[:count] for row, count in zip(table, rows)]
        sizes = [[part.nbytes for part in parts]]
        yield name, [parts[rank]], [np.concatenate(parts)], lambda c, b, s=sizes: c.allgather(b, s)


def _check(communicator: nccl.Communicator) -> dict[str, bool]:
    deadline = time.monotonic() + _TIMEOUT_SECS
    while not communicator.connected.wait(0.1):
        if communicator.failure or time.monotonic() > deadline:
            raise communicator.failure or queue.Empty
    with communicator.gpu.current():
        mine = _Rank(communicator)
        cases = _cases(communicator.rank, communicator.size)
        results = {case[0]: mine.run(*case[1:]) for case in cases}
        stop = GpuError("aborted on purpose")
        communicator.close(stop)
        try:
            mine.run([], [], lambda *_: None)
        except GpuError as error:
            results["abort"] = error is stop
        return {"abort": False, **results}


def main() -> int:
    try:
        gpus = cuda.open_gpus()
        print(f"NCCL {'.'.join(map(str, libnccl.version()))} on", ", ".join(g.name for g in gpus))
        identifier = libnccl.unique_id()
        ranks = [nccl.Communicator(g, rank, len(gpus), identifier) for rank, g in enumerate(gpus)]
        with ThreadPoolExecutor(len(ranks)) as threads:
            results = list(threads.map(_check, ranks))
    except (OSError, GpuError, queue.Empty) as error:
        print(f"FAIL  {str(error) or f'NCCL has not answered in {_TIMEOUT_SECS} s'}")
        return 1
    for name in results[0]:
        print(f"{'ok' if all(result[name] for result in results) else 'FAIL':<5} {name}")
    return int(not all(all(result.values()) for result in results))


if __name__ == "__main__":
    sys.exit(main())
