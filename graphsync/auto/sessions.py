"""What the chief remembers of one of the script's Sessions."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np

from graphsync.analysis import ancestry
from graphsync.analysis.ancestry import VARIABLES
from graphsync.auto import streams
from graphsync.auto.journal import Callbacks
from graphsync.auto.kinds import StepKind
from graphsync.auto.policy import Extent
from graphsync.auto.replicas import Replicas
from graphsync.auto.streams import Streams
from graphsync.auto.workers import Workers
from graphsync.compat import BaseSession, Operation, SessionCallable, Tensor, tf
from graphsync.ops import variables
from graphsync.partition.inference.assumptions import PRODUCTS, Inputs
from graphsync.partition.layouts import Position
from graphsync.partition.lowering.lowered import Branch, Lowered
from graphsync.partition.sharding import ASK_IF_INITIALIZED
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import Node, Unsplittable
from graphsync.partition.step.step import Step

_MOST_FETCH_SETS = 512  # Some scripts build a new op for every run.
_WORK = (
    *PRODUCTS,
    "Gather",
    "ResourceGather",
    "Sum",
    "Mean",
    "Max",
    "LoopCond",
    "Cudnn",
    "BlockLSTM",
)
_CALLS = ("Call", "If", "Case", "While")


def valued_among(ops: Iterable[Operation], ends: Sequence[Tensor | Operation]) -> set[str]:
    """The variables whose values these ops read or write. Some only ask if there is a value."""
    tensors = [tensor for op in ops if op.type not in ASK_IF_INITIALIZED for tensor in op.inputs]
    tensors += [end for end in ends if not isinstance(end, Operation)]
    return {tensor.op.name for tensor in tensors if tensor.op.type in VARIABLES}


class Reach:
    """What a run of some ops in the script's own graph may touch."""

    def __init__(self, ends: Sequence[Tensor | Operation]) -> None:
        ops = ancestry.ancestors(ends)
        held = [op for op in ops if op.type in VARIABLES]
        self.used = {op.name for op in held}
        self.valued = valued_among(ops, ends)
        self.saves = any(op.type.startswith("Save") for op in ops)
        self.restores = any(op.type == "RestoreV2" for op in ops)
        self.written = roles.written_by(ops) if held else set()
        self.draws = {op.name for op in ops if op.type.startswith(("Random", "Truncated"))}
        self.calls = tuple(op.name + "/" for op in ops if op.type.endswith(_CALLS))
        self.extent = Extent(len(ops), sum(map(variables.bytes_held_by, held)))
        # Whether it is more than an initializer, a save or the like.
        self.computes = any(op.type.startswith(_WORK) or op.type.endswith(_CALLS) for op in ops)

    def may_draw(self, name: str) -> bool:
        """Whether it may run the random op that the planner has named so."""
        return name in self.draws or name.startswith(self.calls)


class FetchSet:
    """The runs with the same fetches and targets."""

    def __init__(self, fetches: Sequence[Tensor], targets: Sequence[Operation]) -> None:
        self.fetches, self.targets = list(fetches), list(targets)
        self.kinds: dict[Hashable, StepKind] = {}
        self.unwatched = 0  # So many more of the runs are neither timed nor split.
        self.fed_bytes = 0  # A run whose feeds are larger than this is watched again.
        self.has_run_whole = False
        self.additions = 0  # How often the script has run them through ops that it has just built.
        self.transfers: dict[Hashable, SessionCallable] = {}  # Made by transfers.py.
        self._inputs: dict[Hashable, FetchSet] = {}
        self._reach: Reach | None = None

    @property
    def reach(self) -> Reach:
        if self._reach is None:
            self._reach = Reach([*self.fetches, *self.targets])
        return self._reach

    def extent(self) -> Extent:
        return self.reach.extent

    def of_input(self, step: Step) -> FetchSet:
        """The fetch set of the run that takes the input for one of its steps."""
        key = step.taken, step.input_targets
        if key not in self._inputs:
            graph = step.request.graph
            self._inputs[key] = FetchSet(
                *(list(map(graph.as_graph_element, names)) for names in key)
            )
        return self._inputs[key]


class SessionState:
    def __init__(
        self,
        sess: BaseSession,
        config: tf.ConfigProto,
        spare_pool: int,
        new_workers: Callable[[BaseSession, tf.ConfigProto], Workers],
        has_gpus: bool = False,
    ) -> None:
        """`new_workers` gives a Session of the chief's its partners, which have that config."""
        self.sess = weakref.proxy(sess)  # Or the script could not close it by letting go.
        self.config, self.new_workers, self.has_gpus = config, new_workers, has_gpus
        self.streams = Streams(self.sess, spare_pool)
        self.callbacks = Callbacks(self.streams)
        self.replicas: Replicas | None = None
        self.holding: Any = None  # The `Holding` that keeps its variables within the limit.
        self.is_finding_kernels = False  # The run that does so is to be left alone.
        self.by_ids: dict[tuple[int, ...], FetchSet] = {}
        self.version = 0  # Of the graph, when a new fetch set was last run.
        # What has run on the chief alone since the last split step. None may have changed anything.
        self.alone: set[FetchSet | None] = set()

    def fetch_set(self, fetches: Sequence[Tensor], targets: Sequence[Operation]) -> FetchSet:
        key = (*map(id, fetches), *map(id, targets))
        if key not in self.by_ids:
            if len(self.by_ids) > _MOST_FETCH_SETS:
                self.by_ids = {
                    old: fetch_set
                    for old, fetch_set in list(self.by_ids.items())
                    if any(kind.record.runs > 1 for kind in list(fetch_set.kinds.values()))
                }
                self.alone = {None}
            self.by_ids[key] = FetchSet(fetches, targets)
        return self.by_ids[key]

    def current_replicas(self) -> Replicas:
        """The Session's replicas, once they know which variables the chief has changed alone."""
        if self.replicas is None:
            self.replicas = Replicas(
                self.sess, self.new_workers(self.sess, self.config), self.callbacks
            )
        while self.alone:
            fetch_set = self.alone.pop()
            if fetch_set is None:
                self.replicas.store.fresh.clear()
            elif self.replicas.store.fresh:
                self.replicas.store.fresh -= fetch_set.reach.written
        return self.replicas

    def note_whole(self, fetch_set: FetchSet) -> None:
        """The script's own graph has run these."""
        fetch_set.has_run_whole = True
        self.alone.add(fetch_set)

    def has_drawn(self, draw: Node | Operation) -> bool:
        """Whether the script's own graph may have run it."""
        earlier = [fetch_set for fetch_set in list(self.by_ids.values()) if fetch_set.has_run_whole]
        in_a_run = any(fetch_set.reach.may_draw(draw.name) for fetch_set in earlier)
        return in_a_run or self.streams.has_drawn_whole(draw.name)

    def prepare_draws(self, step: Step) -> None:
        """Gives a step's seeded ops kernels, where no whole run can show the script's."""
        streams.check(step)
        lacking = self.streams.lacking_kernels(step)
        for node in filter(roles.is_seeded, lacking):
            if self.has_drawn(node):
                raise Unsplittable("a seeded random op in a function has drawn unseen", node)
        self.streams.take_over(lacking)

    def feeds_for(
        self,
        lowered: Lowered,
        inputs: Inputs,
        given: Mapping[Symbol, int],
        size: int,
        trusted: Collection[Branch] = (),
    ) -> list[list[np.ndarray]]:
        """Each worker's feeds for a plan. It moves the random streams on."""
        starts = self.streams.starts(lowered.streams, given, self.callbacks.journal.kept)
        return [
            lowered.values_for(inputs, given, position, trusted)
            + streams.states(lowered.streams, starts, given, position)
            for position in [Position(rank, size) for rank in range(size)]
        ]

    def lags_for(self, fetch_set: FetchSet) -> bool:
        """Whether the script's graph needs `catch_up` before it runs these."""
        if self.replicas is None:
            return False
        store, followed = self.replicas.store, self.streams.followed
        if not (store.lasting or store.borrowed or followed):
            return False
        has_shares = not fetch_set.reach.valued.isdisjoint([*store.lasting, *store.borrowed])
        return has_shares or any(map(fetch_set.reach.may_draw, followed))

    def catch_up(self, fetch_set: FetchSet) -> None:
        """Gives the script's graph the variables and the random streams that the workers have."""
        if self.replicas is not None and self.lags_for(fetch_set):
            self.catch_up_with_borrowed(fetch_set)
            lasting = fetch_set.reach.valued.intersection(self.replicas.store.lasting)
            if lasting:
                self.replicas.store.make_whole(lasting)

    def catch_up_with_borrowed(self, fetch_set: FetchSet) -> None:
        """Does what `catch_up` does, but leaves the shares that last where they are."""
        store = self.current_replicas().store
        store.gather(fetch_set.reach.valued & store.borrowed)
        self.streams.catch_up(list(filter(fetch_set.reach.may_draw, self.streams.followed)))
