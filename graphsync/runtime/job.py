"""This process's part in one job: what it holds, and how it ends."""

from __future__ import annotations

import collections
import os
import re
import sys
import threading
import time
from typing import Any, NoReturn, Sequence

from graphsync.cluster import host_daemon
from graphsync.cluster.host import HostInfo
from graphsync.cluster.layout import Layout
from graphsync.cluster.mailbox import Mailbox
from graphsync.cluster.options import Options
from graphsync.cluster.queues import QueueCloser
from graphsync.cluster.task_server import TaskServer
from graphsync.cluster.world import World, abort_launch
from graphsync.compat import Graph, tf
from graphsync.engine.engine import Engine
from graphsync.engine.reports import Members
from graphsync.engine.request import ShareObject
from graphsync.process import watchdog
from graphsync.process.exits import exit_now
from graphsync.process.liveness import LivenessMonitor
from graphsync.process.signals import Stop, StopSignals
from graphsync.runtime.group import Group
from graphsync.runtime.tracing import Tracing
from graphsync.transport.base import Transport
from graphsync.util import errors
from graphsync.util.log import logger

_ABORT_DELAY_SECS = 3  # For the failed script's own exit handlers.
_STRAGGLER_SECS = 6
_PS_STOP_GRACE_SECS = 60
_PEER_ERRORS = re.compile("PeerFailedError|WaitTimeoutError")  # TensorFlow's errors quote these.


class Job:
    """This process's part in one job."""

    task_server: TaskServer
    group: Group  # Of all workers.

    def __init__(self, options: Options) -> None:
        self.options = options
        self.layout = Layout.numbered(0, 1, 0)
        self.failure: errors.RunError | None = None
        self.stop: Stop | None = None
        self._stopped_with = 0  # The exit status, once the job has stopped in good order.
        self.has_left = False
        self.ends_with_its_chief = False  # However its script ends, the others only follow.
        self.shared: dict[Any, Any] = {}  # The shared objects that this task has opened.
        self.resource_uses: collections.Counter[str] = collections.Counter()  # By how many graphs.
        self.resources: list[Any] = []  # What each graph has on the servers. See ps/containers.py.
        self.mailbox: Mailbox | None = None
        self.liveness: LivenessMonitor | None = None
        self.world: World | None = None
        self.launched = False
        self.joined = False
        self.tracing: Tracing | None = None
        self.queues: QueueCloser | None = None
        self.take_place(self.layout, [])

    def take_place(self, layout: Layout, infos: Sequence[HostInfo]) -> None:
        self.layout, self.task_server = layout, TaskServer(layout, self.options, infos)
        self.group = Group(range(len(layout.workers)), layout, self.task_server, None)
        self.infos = infos

    def members(self, group: Group) -> Members:
        return Members(group.ranks, [self.infos[rank].host.split()[0] for rank in group.ranks])

    def start_engine(self, group: Group, transport: Transport) -> None:
        members = self.members(group)
        engine = Engine(transport, members, self.options.timeout_secs, self.options.deadlock_secs)
        group.connection.hosts = len({self.infos[rank].host for rank in group.ranks})
        group.connection.engine = engine
        engine.on_failure = self._on_engine_failure
        engine.on_stop = self.hear_of_stop
        engine.on_stall = self._on_stall

    def _on_stall(self) -> None:
        if self.group.job_wide.stalls is not None:
            self.group.job_wide.stalls.report()

    @property
    def is_alone(self) -> bool:
        return self.world is None and self.liveness is None and self.layout.rank is not None

    def session_target(self) -> str:
        return self.task_server.target() if self.task_server.runs_sessions else ""

    def session_config(
        self, config: tf.ConfigProto | None, graph: Graph | None = None
    ) -> tf.ConfigProto:
        if config is not None and not isinstance(config, tf.ConfigProto):
            raise TypeError(f"config must be a tf.ConfigProto, not {type(config).__name__}")
        result, layout = tf.ConfigProto(), self.layout
        if config is not None:
            result.CopyFrom(config)
        if self.task_server.runs_sessions and not result.device_filters:
            # Unfiltered, the first run waits for every task, those that have finished too.
            tasks = {layout.me, layout.state_server, *layout.ps}
            result.device_filters.extend(task.device for task in sorted(tasks))
        return self.task_server.configure(result, graph)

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

    def request_stop(self, number: int) -> None:
        """Asks all tasks to stop. A signal handler may call it."""
        self.stop = stop = self.stop or Stop(str(self.layout.me), number)
        if self.liveness is not None:
            # The interrupted code may hold the mailbox's lock.
            message = "stop", stop.encode()
            threading.Thread(target=self.liveness.tell_others, args=message, daemon=True).start()

    def hear_of_stop(self, reason: bytes) -> None:
        if reason and self.stop is None:
            self.stop = Stop.decode(reason)

    def exit_stopped(self) -> NoReturn:
        """Exits after a signal, as what follows the training loop is meant for a trained model."""
        assert self.stop is not None
        if self.layout.rank == 0 or not self.launched:
            message = f"graphsync: training has stopped before its end, as {self.stop}"
            print(message, file=sys.stderr, flush=True)
        is_own = self.stop.task == str(self.layout.me)
        self.exit_in_order(
            self.stop.status, host_daemon.SIGNALLED if is_own else host_daemon.STOPPED
        )

    def exit_in_order(self, status: int, how: str) -> NoReturn:
        """Exits with a status that is no failure. All tasks call it."""
        self._stopped_with = status
        if self.launched:
            host_daemon.report(how, status)
        raise SystemExit(status)

    def serve(self) -> NoReturn:
        """What a ps does: nothing, until the workers are done."""
        assert self.liveness is not None
        deadline = [float("inf")]

        def signalled(number: int) -> None:
            deadline[0] = time.monotonic() + _PS_STOP_GRACE_SECS
            self.request_stop(number)

        def tick() -> None:
            if time.monotonic() > deadline[0]:
                raise errors.Error(f"{self.stop}, but the workers train on")

        # The chief cannot save without us, so a signal only passes the word on.
        signals = StopSignals(signalled)
        signals.install()
        try:
            self.liveness.wait_for_workers(tick)
        finally:
            signals.remove()
        if self.stop is not None:
            self.exit_stopped()
        raise SystemExit(0)

    def leave(self, failure: errors.RunError | None = None) -> None:
        if not self.has_left:
            self.has_left = True
            self.failure = self.failure or failure
            self._leave_groups(failure)
            if self.tracing is not None:
                self.tracing.hand_in()
                if self.is_alone:
                    self.tracing.stop(lambda events: [events])
            if self.liveness is not None:
                self.liveness.leave(self.failure)

    def _leave_groups(self, failure: errors.RunError | None) -> None:
        for group in self.group.own_groups():
            if group.connection.gpu_router is not None:
                group.connection.gpu_router.close(failure)
            group.engine.leave(failure)
        if self.group.job_wide.stalls is not None:
            self.group.job_wide.stalls.engine.leave()

    def abort(self, message: str) -> errors.RunError:
        """Ends the process if a launcher started it; otherwise returns the error to raise."""
        failure = errors.PeerFailedError(f"{self.layout.me} aborted the job: {message}")
        if self.launched:
            print(f"graphsync: {failure}", file=sys.stderr)
            abort_launch(1)
        self.leave(failure)
        return failure.again()

    def on_script_failure(self, status: int, reason: str) -> None:
        if status == self._stopped_with or self.ends_with_its_chief:
            return
        who = self.layout.me if self.joined or not self.launched else "a task"
        if self.launched:
            is_effect = _PEER_ERRORS.search(f"{reason} {self.failure!r}")
            host_daemon.report(host_daemon.LOST_PEER if is_effect else host_daemon.FAILED, status)
            # The peers are not told: their tracebacks would bury the one that matters.
            print(f"graphsync: ending the job, as {who} {reason}", file=sys.stderr, flush=True)
            timer = threading.Timer(_ABORT_DELAY_SECS, abort_launch, [1])
            timer.daemon = True
            timer.start()
        else:
            self.leave(errors.PeerFailedError(f"{self.layout.describe(self.layout.me)} {reason}"))

    def _on_engine_failure(self, error: errors.RunError) -> None:
        self.failure = self.failure or error
        self.group.fail_job(error)
        if self.liveness is not None:
            self.liveness.leave(error)

    def on_peer_failure(self, error: errors.PeerFailedError) -> None:
        """Another task has failed. Runs on the mailbox's thread."""
        self.failure = self.failure or error
        self.group.fail_job(error)
        if self.queues is not None:
            self.queues.close_all()
        if not self.has_left:
            logger.error("graphsync: the job has failed: %s", error)
            self._end_process_if_stuck(error)

    def on_thread_failure(self, error: errors.PeerFailedError) -> None:
        """Fails the job, as one of this task's own threads has raised."""
        error = errors.PeerFailedError(f"on {self.layout.me}, {error}")
        assert self.liveness is not None
        self.liveness.fail(error)
        self.liveness.leave(error)

    def _end_process_if_stuck(self, error: errors.RunError) -> None:
        in_ray = "RAY_RAYLET_PID" in os.environ  # Ray's actors are not ours to end.
        if self.task_server.runs_sessions and not in_ray:
            watchdog.end_process_if_stuck(error, lambda: self.has_left)

    def on_mpi_finalize(self) -> None:
        self.leave()
        if self.world is not None:
            self.world.wait_for_all(None, self._after_all_have_ended)

    def _after_all_have_ended(self, allgather: ShareObject) -> None:
        if self.tracing is not None:
            self.tracing.gather(allgather)

    def on_exit(self, status: int) -> None:
        has_failed = status not in (0, self._stopped_with) and not self.ends_with_its_chief
        if has_failed and self.launched:
            abort_launch(status)
            return
        try:
            self.leave()
            if self.liveness is not None and self.joined and not has_failed:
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
        """Waits for the tasks that may still use the variables and queues on this task's server."""
        if self.layout.me in self.layout.ps:
            self.check()
            liveness.wait_for_everyone()
        elif self.layout.me == self.layout.state_server and self.failure is None:
            liveness.wait_for_everyone()
        elif self.layout.rank == 0 and self.tracing is not None and self.failure is None:
            liveness.wait_for_workers()
