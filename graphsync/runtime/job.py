"""This process's part in one job: what it holds, and how it ends."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from typing import Any, Callable

from graphsync.cluster.layout import Layout
from graphsync.cluster.mailbox import Mailbox
from graphsync.cluster.queues import QueueCloser
from graphsync.cluster.task_server import TaskServer
from graphsync.cluster.world import World, abort_launch
from graphsync.engine.engine import Engine
from graphsync.engine.gpu import GpuRouter
from graphsync.native.path import NativePath
from graphsync.process import watchdog
from graphsync.process.exits import exit_now
from graphsync.process.liveness import LivenessMonitor
from graphsync.process.signals import StopSignals
from graphsync.runtime.options import Options
from graphsync.runtime.tracing import Tracing
from graphsync.transport.base import Transport
from graphsync.util import errors
from graphsync.util.log import logger

_ABORT_DELAY_SECS = 3  # For the failed script's own exit handlers.
_STRAGGLER_SECS = 6
_PS_STOP_GRACE_SECS = 60


class Job:
    task_server: TaskServer

    def __init__(self, options: Options) -> None:
        self.options = options
        self.layout = Layout.numbered(0, 1, 0)
        self.host_backend = "local"
        self.expects_nccl = False
        self.spans_tasks = False  # Whether this task's Sessions reach other tasks' devices.
        self.failure: errors.RunError | None = None
        self.stop_requested = threading.Event()
        self.has_left = False
        self.graph_numbers = itertools.count()
        self.shared: dict[Any, Any] = {}  # The shared objects that this task has opened.
        self.mailbox: Mailbox | None = None
        self.liveness: LivenessMonitor | None = None
        self.gpu_router: GpuRouter | None = None  # Only where NCCL may carry tensors.
        self._engine: Engine | None = None
        self.world: World | None = None
        self.launched = False
        self.joined = False
        self.tracing: Tracing | None = None
        self.queues: QueueCloser | None = None

    def start_engine(self, transport: Transport) -> None:
        options = self.options
        self._engine = Engine(transport, options.timeout_secs, options.deadlock_secs)
        self._engine.on_failure = self._on_engine_failure

    @property
    def backend(self) -> str:
        uses_nccl = self.expects_nccl if self.gpu_router is None else not self.gpu_router.obstacle
        return "nccl" if uses_nccl else self.host_backend

    @property
    def is_alone(self) -> bool:
        return self.world is None and self.liveness is None and self.layout.rank is not None

    @property
    def size(self) -> int:
        return len(self.layout.workers)

    @property
    def rank(self) -> int:
        if self.layout.rank is None:
            raise errors.SetupError(
                f"this task is {self.layout.me}: only workers have a rank and take part in "
                "collectives. Guard the call with is_ps() or is_chief()."
            )
        return self.layout.rank

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise errors.SetupError(
                f"this task is {self.layout.me}, and only workers take part in collectives"
            )
        return self._engine

    @property
    def reduces_in_place(self) -> bool:
        return self._engine is not None and self._engine.transport.reduces_in_place

    @property
    def native_path(self) -> NativePath | None:
        return None if self._engine is None else self._engine.transport.native_path

    @property
    def device(self) -> str:
        return self.layout.me.device if self.spans_tasks else ""

    @property
    def cpu_device(self) -> str:
        return self.device + "/device:CPU:0"

    def state_server_target(self) -> str:
        """The target of a Session that reaches the shared state."""
        if self.liveness is None and self.layout.tasks != [self.layout.me]:
            raise errors.SetupError(
                "shared state lives on TensorFlow servers, and this task is not connected to any. "
                "Call graphsync.init(servers=True) or init(num_ps=1); an evaluator cannot."
            )
        return self.task_server.target()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.again()

    def request_stop(self) -> None:
        self.stop_requested.set()
        if self.liveness is not None:
            self.liveness.tell_others("stop")

    def serve(self) -> None:
        """What a ps does: nothing, until the workers are done."""
        assert self.liveness is not None
        deadline = [float("inf")]

        def signalled() -> None:
            deadline[0] = time.monotonic() + _PS_STOP_GRACE_SECS
            self.request_stop()

        def tick() -> None:
            if time.monotonic() > deadline[0]:
                raise errors.Error(f"{self.layout.me} was told to stop, but the workers train on")

        # The chief cannot save without us, so a signal only passes the word on.
        signals = StopSignals(signalled)
        signals.install()
        try:
            self.liveness.wait_for_workers(tick)
        finally:
            signals.remove()

    def leave(self, failure: errors.RunError | None = None) -> None:
        if not self.has_left:
            self.has_left = True
            self.failure = self.failure or failure
            if self.gpu_router is not None:
                self.gpu_router.close(self.failure)
            if self._engine is not None:
                self._engine.leave(failure)
            if self.tracing is not None:
                self.tracing.hand_in()
            if self.liveness is not None:
                self.liveness.leave(self.failure)

    def abort(self, message: str) -> errors.RunError:
        """Ends the process if a launcher started it; otherwise returns the error to raise."""
        failure = errors.PeerFailedError(f"{self.layout.me} aborted the job: {message}")
        if self.launched:
            print(f"graphsync: {failure}", file=sys.stderr)
            abort_launch(1)
        self.leave(failure)
        return failure.again()

    def on_script_failure(self, reason: str) -> None:
        who = self.layout.me if self.joined or not self.launched else "a task"
        if self.launched:
            # The peers are not told: their tracebacks would bury the one that matters.
            print(f"graphsync: ending the job, as {who} {reason}", file=sys.stderr, flush=True)
            timer = threading.Timer(_ABORT_DELAY_SECS, abort_launch, [1])
            timer.daemon = True
            timer.start()
        else:
            self.leave(errors.PeerFailedError(f"{self.layout.describe(self.layout.me)} {reason}"))

    def _on_engine_failure(self, error: errors.RunError) -> None:
        self.failure = self.failure or error
        if self.liveness is not None:
            self.liveness.leave(error)

    def on_peer_failure(self, error: errors.PeerFailedError) -> None:
        """Another task has failed. Runs on the mailbox's thread."""
        self.failure = self.failure or error
        if self._engine is not None:
            self._engine.fail(error)
        if self.queues is not None:
            self.queues.close_all()
        if not self.has_left:
            logger.error("graphsync: the job has failed: %s", error)
            self._end_process_if_stuck(error)

    def _end_process_if_stuck(self, error: errors.RunError) -> None:
        in_ray = "RAY_RAYLET_PID" in os.environ  # Ray's actors are not ours to end.
        if self.spans_tasks and not (self.launched or in_ray):
            watchdog.end_process_if_stuck(error, lambda: self.has_left)

    def on_mpi_finalize(self) -> None:
        self.leave()
        if self.world is not None:
            self.world.wait_for_all(None, self._after_all_have_ended)

    def _after_all_have_ended(self, allgather: Callable[[Any], list[Any]]) -> None:
        if self.tracing is not None:
            self.tracing.gather(allgather)

    def on_exit(self, status: int) -> None:
        if status and self.launched:
            abort_launch(status)
            return
        try:
            self.leave()
            if self.liveness is not None and self.joined and not status:
                self._host_until_the_end(self.liveness)
            if self.world is not None:
                # After a failure, a peer that does not follow us out is hung.
                self.world.close(
                    _STRAGGLER_SECS if self.failure else None, self._after_all_have_ended
                )
        except errors.Error as error:
            print(f"graphsync.{type(error).__name__}: {self.failure or error}", file=sys.stderr)
            abort_launch(1)
            exit_now(1)
        if self.mailbox is not None:
            self.mailbox.close()

    def _host_until_the_end(self, liveness: LivenessMonitor) -> None:
        """Others may still use the variables and queues on this task's server."""
        if self.layout.me in self.layout.ps:
            self.check()
            liveness.wait_for_everyone()
        elif self.layout.me == self.layout.state_server and self.failure is None:
            liveness.wait_for_everyone()
        elif self.layout.rank == 0 and self.tracing is not None and self.failure is None:
            liveness.wait_for_workers()
