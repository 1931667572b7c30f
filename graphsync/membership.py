"""This process's part in one job: how it joins, what it holds meanwhile, and how it ends."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from typing import Any, Callable, NamedTuple, Sequence

from graphsync import errors
from graphsync.cluster import addresses, description, gpus, host, launcher, watchdog, world
from graphsync.cluster.exits import ExitWatch, exit_now
from graphsync.cluster.layout import Layout
from graphsync.cluster.mailbox import Mailbox
from graphsync.cluster.queues import QueueCloser
from graphsync.cluster.roster import Roster
from graphsync.cluster.signals import StopSignals
from graphsync.cluster.station import Station
from graphsync.log import logger
from graphsync.options import Options
from graphsync.transport import choice, reports, timeline
from graphsync.transport.base import Transport
from graphsync.transport.engine import Engine
from graphsync.transport.grpc import GrpcTransport
from graphsync.transport.mpi import MpiTransport
from graphsync.transport.tracing import Tracing
from graphsync.transport.turns import Turnstile

_ABORT_DELAY_SECS = 3  # For the failed script's own exit handlers.
_STRAGGLER_SECS = 6
_PS_STOP_GRACE_SECS = 60


class _Hello(NamedTuple):
    seat: host.Seat
    settings: str
    interfaces: list[addresses.Interface]


class Job:
    station: Station

    def __init__(self, options: Options) -> None:
        self.options = options
        self.layout = Layout.numbered(0, 1, 0)
        self.backend = "local"
        self.spans_tasks = False  # Whether this task's Sessions reach other tasks' devices.
        self.failure: errors.RunError | None = None
        self.stop_requested = threading.Event()
        self.has_left = False
        self.graph_numbers = itertools.count()
        self.shared: dict[Any, Any] = {}  # The shared objects that this task has opened.
        self.mailbox: Mailbox | None = None
        self.roster: Roster | None = None
        self.turnstile: Turnstile | None = None  # Only with NCCL.
        self.instance_keys: set[int] = set()
        self._engine: Engine | None = None
        self._world: world.World | None = None
        self._launched = False
        self._joined = False
        self._tracing: Tracing | None = None
        self._queues: QueueCloser | None = None

    # Joining

    def join(self) -> None:
        options = self.options
        inherited = launcher.environment_is_claimed()
        found = None if inherited else launcher.find_launcher()
        described = None
        if options.cluster is not None:
            described = description.from_arguments(
                options.cluster, options.job_name, options.task_index
            )
        elif options.comm is not None or found is not None:
            self._launched = True
        elif not inherited:
            described = description.from_tf_config(os.environ.get("TF_CONFIG", ""))

        if self._launched:
            self._join_mpi(found)
        elif described is not None:
            self._join_cluster(described)
        else:
            self._join_alone()
        if options.cluster is None and not self.is_alone:
            launcher.claim_environment()
        if self.layout.me in self.layout.tasks and (self.layout.ps or options.servers):
            self.spans_tasks = True
        self._joined = True

    def _join_alone(self) -> None:
        if self.options.wanted_ps:
            logger.warning("graphsync: this process runs alone, so num_ps is ignored")
        self._refuse_backend("mpi", "no MPI launcher started this process")
        self._refuse_backend("grpc", "this process is in no cluster")
        self.station = Station(self.layout, self.options, [])
        self._connect([host.my_seat()], lambda value: [value])

    def _join_mpi(self, found: launcher.Launcher | None) -> None:
        options = self.options
        ExitWatch(self._script_failed, self._process_ends)
        self._world = ranks = world.World(options.comm, found, options.timeout_secs)
        ranks.before_finalize(self._mpi_ends)
        hellos = self._greet(ranks.allgather)
        num_ps = options.wanted_ps or 0
        if num_ps >= ranks.size:
            raise errors.SetupError(
                f"num_ps={num_ps} leaves no worker among {ranks.size} process(es). "
                f"The ps tasks count too: use mpirun -n {num_ps + 1} or more."
            )
        self.layout = Layout.numbered(ranks.rank, ranks.size, num_ps)
        if ranks.rank == 0 and host.is_pinned_to_one_core(hellos[0].seat):
            logger.warning(
                "graphsync: the launcher has pinned each rank to one core, so TensorFlow cannot "
                "use the others. Add --bind-to none to mpirun (--cpu-bind=none to srun)."
            )
        seats = [hello.seat for hello in hellos]
        self.station = Station(self.layout, options, seats)
        talks_by_grpc = num_ps or options.servers or options.backend == "grpc"
        if talks_by_grpc or self._obstacle_to_nccl(seats) is None:
            interfaces = {hello.seat.host: hello.interfaces for hello in hellos}
            address = addresses.choose_address(seats[ranks.rank].host, interfaces)
            everyone = ranks.allgather(f"{address}:{self.station.reserve_port()}")
            self.layout.addresses = dict(zip(self.layout.tasks, everyone))
        if talks_by_grpc:
            self._open_server()
        self._connect(seats, ranks.allgather)

    def _join_cluster(self, layout: Layout) -> None:
        wanted_ps = self.options.wanted_ps
        if wanted_ps not in (None, len(layout.ps)):
            raise errors.SetupError(
                f"num_ps={wanted_ps}, but the cluster lists {len(layout.ps)} ps task(s). "
                "Leave num_ps out, or make the two agree."
            )
        self._refuse_backend("mpi", "the cluster was not started by an MPI launcher")
        self.layout = layout
        mine = host.my_seat()
        # The server's threads and card are fixed before the tasks can talk, so addresses must tell
        # who shares this host.
        seats = [mine._replace(host=layout.host_of(task)) for task in layout.tasks]
        self.station = Station(layout, self.options, seats)
        if layout.me not in layout.tasks:
            return  # An evaluator.
        ExitWatch(self._script_failed, self._process_ends)
        roster = self._open_server()
        roster.watch_for_deaths()
        self._connect([hello.seat for hello in self._greet(roster.allgather)], roster.allgather)

    def _refuse_backend(self, name: str, reason: str) -> None:
        if self.options.backend == name:
            raise errors.SetupError(f'backend="{name}" cannot run: {reason}. Use backend="auto".')

    def _greet(self, allgather: Callable[[Any], list[Any]]) -> list[_Hello]:
        options = self.options
        settings = f"backend={options.backend!r}"
        if self._launched:
            settings += f", num_ps={options.wanted_ps or 0}, servers={bool(options.servers)}"
        hellos = allgather(_Hello(host.my_seat(), settings, addresses.my_interfaces()))
        if any(hello.settings != settings for hello in hellos):
            sides = reports.sides([hello.settings for hello in hellos]).replace("worker", "rank")
            raise errors.SetupError(f"every task must call init() alike, but:\n{sides}")
        return hellos

    def _obstacle_to_nccl(self, seats: Sequence[host.Seat]) -> str | None:
        workers = seats[: self.size]
        if self.options.backend not in ("auto", "nccl"):
            return "another backend was asked for"
        obstacle = gpus.obstacle_to_nccl([s.cards for s in workers], [s.host for s in workers])
        return obstacle or ("there is only one worker" if self.size == 1 else None)

    def _open_server(self) -> Roster:
        target = self.station.target()
        self.mailbox = Mailbox(self.layout, target)
        self.mailbox.on("stop", lambda *_: self.stop_requested.set())
        self.roster = Roster(self.layout, self.mailbox, self.options.timeout_secs, self._job_failed)
        if self.layout.me == self.layout.keeper:
            self._queues = QueueCloser(self.layout, self.mailbox, target)
            self.roster.on_workers_done.append(self._queues.close_all)
        self.mailbox.open()
        return self.roster

    def _connect(self, seats: Sequence[host.Seat], allgather: Callable[[Any], list[Any]]) -> None:
        options, layout, size = self.options, self.layout, self.size
        self.station.take_seat(seats)
        obstacle = self._obstacle_to_nccl(seats)
        if obstacle is not None and not (size == 1 and seats[0].cards):
            self._refuse_backend("nccl", obstacle)
        if size > 1:
            self._refuse_backend("local", f"the job has {size} workers")
        wanted = "auto" if options.backend in ("host", "nccl") else options.backend
        transport = choice.connect(wanted, layout.rank, seats[:size], allgather, self._network)
        if transport is not None:
            self._engine = Engine(transport, options.timeout_secs, options.deadlock_secs)
            self._engine.on_failure = self._engine_failed
            if obstacle is None:
                limit = options.deadlock_secs or options.timeout_secs
                self.turnstile = Turnstile(self._engine, limit, self._stuck_in_nccl)
        path = timeline.wanted_path() if layout.rank == 0 and size > 1 else None
        carrier, path = allgather((transport and transport.name, path))[0]  # Also: all are ready.
        if path is not None:
            self._tracing = Tracing(path, layout, self._engine, self.mailbox)
            allgather(None)
        self.backend = "nccl" if obstacle is None else carrier
        if layout.rank != 0:
            return
        if size == 1 and options.backend not in ("auto", "host", "local"):
            logger.warning('graphsync: with one worker, backend="%s" is unused', options.backend)
        elif (
            size > 1
            and obstacle
            and options.backend == "auto"
            and any(s.cards for s in seats[:size])
        ):
            logger.warning("graphsync: gradients go through the host and not NCCL: %s", obstacle)

    def _network(self, ranks: Sequence[int]) -> Transport | None:
        layout = self.layout
        member = layout.rank in ranks
        if self._world is not None and self.options.backend != "grpc":
            if not self._world.allows_threads:
                raise errors.SetupError(
                    "the MPI transport calls MPI from several threads, but MPI was started "
                    "without support for that. Call graphsync.init() before importing mpi4py.MPI, "
                    'or set mpi4py.rc.thread_level = "multiple".'
                )
            comm = self._world.subgroup(member)
            return MpiTransport(comm) if member else None
        assert self.mailbox is not None
        tasks = [layout.workers[rank] for rank in ranks]
        channel = f"among-{len(ranks)}"
        return GrpcTransport(self.mailbox, tasks, layout.me, channel) if member else None

    # While the job runs

    @property
    def is_alone(self) -> bool:
        return self._world is None and self.roster is None and self.layout.rank is not None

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
    def device(self) -> str:
        return self.layout.me.device if self.spans_tasks else ""

    @property
    def sessions_use_server(self) -> bool:
        return self.spans_tasks or self.turnstile is not None

    @property
    def cpu_device(self) -> str:
        return self.device + "/device:CPU:0"

    def keeper_target(self) -> str:
        """The target of a Session that reaches the shared state."""
        if self.roster is None and self.layout.tasks != [self.layout.me]:
            raise errors.SetupError(
                "shared state lives on TensorFlow servers, and this task is not connected to any. "
                "Call graphsync.init(servers=True) or init(num_ps=1); an evaluator cannot."
            )
        return self.station.target()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.again()

    def request_stop(self) -> None:
        self.stop_requested.set()
        if self.roster is not None:
            self.roster.tell_others("stop")

    def serve(self) -> None:
        """What a ps does: nothing, until the workers are done."""
        assert self.roster is not None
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
            self.roster.wait_for_workers(tick)
        finally:
            signals.remove()

    # Ending

    def leave(self, failure: errors.RunError | None = None) -> None:
        if not self.has_left:
            self.has_left = True
            holder = self.turnstile and self.turnstile.holder
            if holder and failure is None:
                failure = errors.PeerFailedError(f"{self.layout.me} left in the middle of {holder}")
            self.failure = self.failure or failure
            if self._engine is not None:
                self._engine.leave(failure)
            if self._tracing is not None:
                self._tracing.hand_in()
            if self.roster is not None:
                self.roster.leave(self.failure)

    def abort(self, message: str) -> errors.RunError:
        """Ends the process if a launcher started it; otherwise returns the error to raise."""
        failure = errors.PeerFailedError(f"{self.layout.me} aborted the job: {message}")
        if self._launched:
            print(f"graphsync: {failure}", file=sys.stderr)
            world.abort_launch(1)
        self.leave(failure)
        return failure.again()

    def _script_failed(self, reason: str) -> None:
        who = self.layout.me if self._joined or not self._launched else "a task"
        if self._launched:
            # The peers are not told: their tracebacks would bury the one that matters.
            print(f"graphsync: ending the job, as {who} {reason}", file=sys.stderr, flush=True)
            timer = threading.Timer(_ABORT_DELAY_SECS, world.abort_launch, [1])
            timer.daemon = True
            timer.start()
        else:
            self.leave(errors.PeerFailedError(f"{self.layout.describe(self.layout.me)} {reason}"))

    def _engine_failed(self, error: errors.RunError) -> None:
        self.failure = self.failure or error
        if self.roster is not None:
            self.roster.leave(error)

    def _job_failed(self, error: errors.PeerFailedError) -> None:
        """Another task has failed. Runs on the mailbox's thread."""
        self.failure = self.failure or error
        if self._engine is not None:
            self._engine.fail(error)
        if self._queues is not None:
            self._queues.close_all()
        if not self.has_left:
            logger.error("graphsync: the job has failed: %s", error)
            self._end_process_if_stuck(error)

    def _stuck_in_nccl(self, error: errors.RunError) -> None:
        if self._launched:
            self.abort(str(error))
        self.engine.fail(error)
        self._end_process_if_stuck(error)

    def _end_process_if_stuck(self, error: errors.RunError) -> None:
        in_ray = "RAY_RAYLET_PID" in os.environ  # Ray's actors are not ours to end.
        if self.sessions_use_server and not (self._launched or in_ray):
            watchdog.end_process_if_stuck(error, lambda: self.has_left)

    def _mpi_ends(self) -> None:
        self.leave()
        if self._world is not None:
            self._world.wait_for_all(None, self._after_all_have_ended)

    def _after_all_have_ended(self, allgather: Callable[[Any], list[Any]]) -> None:
        if self._tracing is not None:
            self._tracing.gather(allgather)

    def _process_ends(self, status: int) -> None:
        if status and self._launched:
            world.abort_launch(status)
            return
        try:
            self.leave()
            if self.roster is not None and self._joined and not status:
                self._host_until_the_end(self.roster)
            if self._world is not None:
                # After a failure, a peer that does not follow us out is hung.
                self._world.close(
                    _STRAGGLER_SECS if self.failure else None, self._after_all_have_ended
                )
        except errors.Error as error:
            print(f"graphsync.{type(error).__name__}: {self.failure or error}", file=sys.stderr)
            world.abort_launch(1)
            exit_now(1)
        if self.mailbox is not None:
            self.mailbox.close()

    def _host_until_the_end(self, roster: Roster) -> None:
        """Others may still use the variables and queues on this task's server."""
        if self.layout.me in self.layout.ps:
            self.check()
            roster.wait_for_everyone()
        elif self.layout.me == self.layout.keeper and self.failure is None:
            roster.wait_for_everyone()
        elif self.layout.rank == 0 and self._tracing is not None and self.failure is None:
            roster.wait_for_workers()
