"""Runs agreed requests whose buffers are on GPUs: through NCCL, or else through the host.

A script may choose its GPU at any time before its first step. So each request tells which GPU it
is on, and all workers draw the same conclusion from that.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from graphsync.cluster import gpus
from graphsync.compat import tf
from graphsync.engine import exchange
from graphsync.engine.engine import Engine
from graphsync.engine.request import Request, ShareObject, Transfer
from graphsync.transport import cuda, libnccl, nccl
from graphsync.transport.base import Transport
from graphsync.util import errors, threads
from graphsync.util.deadline import Deadline
from graphsync.util.log import logger

_WATCH_SECS = 0.1
_ENOUGH_FREE_BYTES = 1 << 30
_turn = threading.Lock()  # Held by the group that launches next.
_jitter = random.Random()  # The script may have seeded the module's own alike on all workers.


class BackendError(errors.RunError, errors.SetupError, tf.errors.UnknownError):
    """A SetupError that only the first step can show."""


def refusal(obstacle: str) -> str:
    return f'backend="nccl" cannot run: {obstacle.rstrip(".")}. Or use backend="auto".'


class Buffers:
    """One op's inputs, and room for its results, as arrays whose memory is on `gpu`.

    They must not be read on the host unless `gpu` is None. They live as long as this object.
    """

    gpu: cuda.Gpu | None
    ready: cuda.Event | None
    sources: list[np.ndarray]
    results: list[np.ndarray]


class GpuRequest(Request):
    """A request on GPU buffers. It ends when the GPU has, long after the engine has moved on."""

    waits_inline = False  # The thread that would wait has the backward pass to launch.

    def __init__(
        self,
        transfer: Transfer,
        router: GpuRouter,
        buffers: Buffers,
        launch: Callable[[nccl.Communicator, Sequence[nccl.Buffer]], None],
        on_host: Sequence[np.ndarray],
    ) -> None:
        """`on_host` has further values, which the transfer needs if it cannot use NCCL."""
        super().__init__(transfer, buffers.sources)
        self._router, self._buffers, self._launch = router, buffers, launch
        self._on_host = on_host

    def _prepare(self, values: Sequence[np.ndarray]) -> None:
        """Prepares nothing, as the host must not read the values."""

    def payload(self, room: int) -> tuple[str | None, bool]:
        gpu = self._buffers.gpu
        return None if gpu is None else gpu.uuid, self._router.is_one_of_several

    def execute(self, transport: Transport, payloads: Sequence[Any]) -> None:
        buffers, enqueue = self._buffers, self._launch
        del self._buffers
        gpu_ids, among_several = zip(*payloads)

        def launch(communicator: nccl.Communicator) -> None:
            pairs = zip(buffers.sources, buffers.results)
            given = [
                nccl.Buffer(a.ctypes.data, b.ctypes.data, a.nbytes, a.dtype.name) for a, b in pairs
            ]
            enqueue(communicator, given)

        with _taking_turns(transport) if any(among_several) else contextlib.nullcontext():
            communicator = self._router.choose(buffers.gpu, gpu_ids)
            if communicator is not None:
                return communicator.submit(nccl.Submission(launch, buffers.ready, self._on_done))
        self._stage(transport, self.transfer, buffers)

    def execute_among(self, transport: Transport, count: int, share: ShareObject) -> None:
        """Goes through the host, as a worker that has joined has no buffers on its GPU."""
        buffers = self._buffers
        del self._buffers
        self._stage(transport, self.transfer.among(count), buffers)

    def _on_done(self, error: Exception | None) -> None:
        self.finish([], None if error is None else self._router.fail(error, self.label))

    def _stage(self, transport: Transport, transfer: Transfer, buffers: Buffers) -> None:
        gpu, values = buffers.gpu, buffers.sources
        if gpu is not None:
            values = [np.empty(source.shape, source.dtype) for source in buffers.sources]
            with gpu.current():
                gpu.wait_for(buffers.ready)
                for value, source in zip(values, buffers.sources):
                    gpu.download(value, source.ctypes.data)
        prepared = transfer.prepare([*values, *self._on_host])
        payloads = exchange.share_object(transport, transfer.payload(prepared, 0))
        results = transfer.execute(transport, prepared, payloads)
        for target, result in zip(buffers.results, results):
            if gpu is None:
                target[...] = result
            else:
                with gpu.current():
                    gpu.upload(target.ctypes.data, np.ascontiguousarray(result))
        self.finish([])


@contextlib.contextmanager
def _taking_turns(transport: Transport) -> Iterator[None]:
    """Gives the launches of all groups one order, though each group has an engine of its own.

    A group launches while it has the turn on all its workers at once. If it gets only some, it
    gives them back, as another group may have the rest.
    """
    while True:
        with contextlib.ExitStack() as held:
            has_turn = _turn.acquire(timeout=_jitter.uniform(0.001, 0.01))
            if has_turn:
                held.callback(_turn.release)
            if all(exchange.share_object(transport, has_turn)):
                yield
                return
        time.sleep(_jitter.uniform(0, 0.002))


class GpuRouter:
    """Owns the NCCL communicators, and watches them: a stuck launch notices nothing by itself."""

    def __init__(
        self,
        engine: Engine,
        version: tuple[int, ...],
        is_required: bool,
        obstacle: str | None,
        timeout_secs: float | None,
        stall_secs: float | None,
    ) -> None:
        """`version` is the oldest NCCL among the workers, and `obstacle` the one to expect."""
        self.version, self.obstacle = version, obstacle
        self._engine, self._is_required = engine, is_required
        self._timeout_secs, self._stall_secs = timeout_secs, stall_secs
        # By the workers' GPUs.
        self._ways: dict[tuple[str | None, ...], nccl.Communicator | str] = {}
        self._communicators: list[nccl.Communicator] = []
        self._has_warned = engine.rank != 0
        self._closed = threading.Event()
        self.is_one_of_several = False
        self.expects_gpus = True  # Under --auto, a Session without any is the script's choice.

    def like(self, engine: Engine) -> GpuRouter:
        """A router with the same settings, for another group's engine."""
        limits = self._timeout_secs, self._stall_secs
        other = GpuRouter(engine, self.version, self._is_required, self.obstacle, *limits)
        self.is_one_of_several = other.is_one_of_several = True
        return other

    def choose(
        self, gpu: cuda.Gpu | None, gpu_ids: tuple[str | None, ...]
    ) -> nccl.Communicator | None:
        """The communicator for these GPUs, or None to go through the host.

        All workers call it together, with the same UUIDs.
        """
        if not any(gpu_ids) and (self._communicators or not self.expects_gpus):
            return None  # This Session has no GPU, though others have.
        if gpu_ids not in self._ways:
            obstacle = gpus.sharing(gpu_ids)
            if None in gpu_ids:
                obstacle = (
                    f"the Session of {self._engine.members.name([gpu_ids.index(None)])} has no "
                    "GPU. Let it have one (`graphsync doctor` checks that TensorFlow can), or pass "
                    'backend="host"'
                )
            self._ways[gpu_ids] = obstacle or self._connect(gpu)  # type: ignore[arg-type]
        way = self._ways[gpu_ids]
        self.obstacle = way if isinstance(way, str) else None
        if not isinstance(way, str):
            return way
        if self._is_required:
            raise BackendError(refusal(way))
        if not self._has_warned:
            self._has_warned = True
            warn_of_host(way)
        return None

    def fail(self, cause: Exception, label: str) -> errors.RunError:
        error = cause
        if not isinstance(error, errors.RunError):
            error = errors.PeerFailedError(f"NCCL failed on {self._engine.me} in {label}: {cause}")
        self._engine.fail(error)
        return error

    def close(self, error: errors.RunError | None) -> None:
        self._closed.set()
        for communicator in self._communicators:
            communicator.close(error)

    def _connect(self, gpu: cuda.Gpu) -> nccl.Communicator | str:
        """The communicator, or why there is none."""
        transport = self._engine.transport
        identifier: bytes | str = ""
        try:
            with gpu.current():
                identifier = libnccl.unique_id() if transport.rank == 0 else ""
        except cuda.GpuError as error:
            identifier = str(error)
        identifier = exchange.share_object(transport, identifier)[0]
        if isinstance(identifier, str):
            return identifier
        communicator = nccl.Communicator(gpu, transport.rank, transport.size, identifier)
        obstacle = self._wait_for_all(communicator, communicator.connected)
        if obstacle is None:
            checked = threading.Event()
            communicator.submit(
                nccl.Submission(nccl.Communicator.check, None, lambda _: checked.set())
            )
            obstacle = self._wait_for_all(communicator, checked)
        if obstacle is not None:
            return obstacle
        self._communicators.append(communicator)
        threads.start("nccl-watch", lambda: self._watch(communicator), communicator.close)
        return communicator

    def _wait_for_all(self, communicator: nccl.Communicator, done: threading.Event) -> str | None:
        """Waits until all workers are `done`, or returns what has gone wrong on any of them.

        One that has failed would leave the others waiting inside NCCL.
        """
        deadline = Deadline(self._timeout_secs)
        while True:
            is_done = done.wait(_WATCH_SECS)
            try:
                communicator.stalled_secs()
            except cuda.GpuError as error:
                communicator.close(error)
            mine = is_done, communicator.failure and _explain(communicator)
            states, failures = zip(*exchange.share_object(self._engine.transport, mine))
            for rank, failure in enumerate(failures):
                if failure:
                    communicator.close(cuda.GpuError(failure))
                    return f"on {self._engine.members.name([rank])}, {failure}"
            if all(states):
                return None
            deadline.check("NCCL to connect the workers (NCCL_DEBUG=INFO shows how it tries)")

    def _watch(self, communicator: nccl.Communicator) -> None:
        while not self._closed.is_set() and communicator.failure is None:
            time.sleep(_WATCH_SECS)
            try:
                stalled_secs = communicator.stalled_secs()
                if stalled_secs > _WATCH_SECS:
                    self._engine.check_peers()
                if self._stall_secs is not None and stalled_secs > self._stall_secs:
                    raise errors.WaitTimeoutError(
                        f"every worker has agreed to an NCCL launch, and on "
                        f"{self._engine.me} it has not completed in {self._stall_secs:g} s. A "
                        "worker is frozen, or a GPU or a link has failed. If a wait this long is "
                        "normal, raise init(deadlock_secs=...)."
                    )
            except (cuda.GpuError, errors.RunError) as error:
                communicator.close(error)


def _explain(communicator: nccl.Communicator) -> str:
    with contextlib.suppress(cuda.GpuError), communicator.gpu.current():
        free = communicator.gpu.free_bytes()
        if free < _ENOUGH_FREE_BYTES:
            return (
                f"{str(communicator.failure).rstrip('.')}. TensorFlow has left {free >> 20} MB of "
                "the GPU, for NCCL, cuDNN and cuBLAS together: in the Session's gpu_options, lower "
                "per_process_gpu_memory_fraction or set allow_growth"
            )
    return str(communicator.failure)


def warn_of_host(obstacle: str) -> None:
    logger.warning("graphsync: GPU tensors go through the host and not NCCL: %s", obstacle)
