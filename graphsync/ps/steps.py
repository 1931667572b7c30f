"""Has a synchronous step change the state on a ps once, as one process would.

A run that reduces gradients may also move a counter or an average. The chief does that. The other
workers run a copy of the graph's end that lacks those writes, and all then wait for the chief.
"""

from __future__ import annotations

import functools
import threading
import uuid
import weakref
from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance, statistics
from graphsync.compat import BaseSession, Operation, RunCall, SessionCallable, Tensor, tf
from graphsync.ops.allgather import gather_from_active
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.extension import Extension
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.ops.lowering.identity import Op
from graphsync.ps import containers, copies, first_batches, lookups
from graphsync.ps.arrivals import Arrivals
from graphsync.ps.limits import job_of
from graphsync.ps.statistics import OwnStatistics, move_to_worker
from graphsync.ps.writes import SingleWrites
from graphsync.runtime.group import Group
from graphsync.util.errors import MismatchError

_KIND = "the end of a step"


class OnceAStep(runs.Observer):
    replaces_runs = True

    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self.container = f"graphsync-copies-{uuid.uuid4().hex}"
        self._steps = runs.Cache(functools.partial(_Step, self))
        self.statistics_ahead: set[str] = set()  # See `OwnStatistics`.
        self._using_copies = threading.Lock()

    def reroute(self, run: compat.Run) -> compat.Run:
        return functools.partial(self._run, run)

    def _run(self, run: compat.Run, call: RunCall) -> list[Any]:
        step = self._steps.get(call.targets, call.fetches, call.fed)
        if not step.collectives or call.handle is not None:
            return run(call)
        posts = [op.record.posts for op in step.collectives]
        loaded = self._loaded(step, call.sess)
        own_statistics = loaded.statistics
        if own_statistics is not None:
            own_statistics.before_pass()
        if not (step.makes_writes and call.asks_for_more()):
            results = self._run_with_copies(loaded, call)
        elif own_statistics is None:
            results = run(call)
        else:
            with own_statistics.moved_on_the_ps():
                results = run(call)
        for op, before in zip(step.collectives, posts):
            if op.record.posts != before:  # With accumulate=, most passes do not communicate.
                if own_statistics is not None:
                    own_statistics.after_step()
                return step.end(op, list(results))
        return results

    def _loaded(self, step: _Step, sess: BaseSession) -> _Loaded:
        loaded = vars(sess).setdefault("_graphsync_steps", {})
        if step not in loaded:
            loaded[step] = _Loaded(step, sess, self)
        return loaded[step]

    def _run_with_copies(self, loaded: _Loaded, call: RunCall) -> list[Any]:
        has_copies = self._using_copies.acquire(blocking=False)  # Another thread may have them.
        try:
            return compat.with_errors_of(call.sess, loaded.run, has_copies, call)
        finally:
            if has_copies:
                self._using_copies.release()


class _Step:
    """The runs with certain targets, fetches and feeds."""

    def __init__(
        self,
        observer: OnceAStep,
        targets: Sequence[Operation],
        fetches: Sequence[Tensor],
        fed: Sequence[Tensor],
    ) -> None:
        self._state = state = observer.state
        self.targets, self.fetches, self.fed = targets, fetches, fed
        self.ops = ancestry.ancestors([*targets, *fetches], ancestry.cut_by(fed))
        reductions = provenance.syncs_among(state.graph, self.ops)
        self.collectives = list(dict.fromkeys(reduction.ops[0] for reduction in reductions))
        if not self.collectives:
            return
        saved = state.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        on_ps = [variable for variable in saved if job_of(variable.op) == "ps"]
        self.statistics = sorted(statistics.find(self.ops, on_ps), key=compat.serial_number)
        others = {v.op for v in on_ps}.difference(self.statistics)
        self.writes = SingleWrites(state.graph, self.ops, others)
        self.after_writes = ancestry.descendants([*self.writes.ops, *self.statistics], self.ops)
        self._copy_ops(observer)
        self._reads = {i: _read_by(t) for i, t in enumerate(fetches) if t.op in self.after_writes}
        marked = provenance.reductions_by_op(state.graph)
        self._plan_reads(reductions, {op for op in self.ops & set(marked) if marked[op].given})

    def _copy_ops(self, observer: OnceAStep) -> None:
        """Copies the ops that this worker cannot run as the script has built them."""
        nodes, is_chief = self.writes.nodes, self.collectives[0].group.is_chief
        ops = ancestry.descendants(self.statistics, self.ops) if is_chief else self.after_writes
        self.copied = {op.name for op in ops}
        self.makes_writes = is_chief or not ops
        self.writes.copy(ops, keeps_writes=is_chief)
        move_to_worker(nodes, ops, self.statistics, observer.group.device)
        by_name = {node.name: node for node in nodes.graph_def.node}
        self.own_statistics = [by_name[nodes.prefix + op.name] for op in self.statistics]
        for op, node in zip(self.statistics, self.own_statistics):
            node.attr["container"].s = observer.container.encode()
            node.attr["shared_name"].s = f"{op.name}/own".encode()

    def _plan_reads(
        self, reductions: Sequence[provenance.Reduction], results: set[Operation]
    ) -> None:
        """`results` are the ops that give the reduced gradients."""
        updates = [end for reduction in reductions for end in reduction.update]
        updates = [end for end in updates if end.graph is self._state.graph]
        ops = ancestry.ancestors(
            [*self.targets, *self.fetches, *updates], ancestry.cut_by(self.fed)
        )
        forward = ancestry.ancestors(results, ancestry.cut_by(self.fed))
        sources = self._state.observers[Arrivals].sources
        arrivals = {op: sources[op] for op in forward - self.after_writes if op in sources}
        fed = {tensor.op for tensor in self.fed}
        arrivals = {op: each for op, each in arrivals.items() if fed.isdisjoint(_way(op, each))}
        is_chiefs_alone = any(map(_takes_input, ops - self.ops))
        self.copies = None
        if not is_chiefs_alone:
            self.copies = copies.plan(ops, forward, arrivals, self.statistics)
        self.lookups = {op: each for op, each in arrivals.items() if lookups.gathers_rows(each)}

    def name_here(self, name: str) -> str:
        """The name under which this worker runs the op, or has the tensor."""
        is_copied = name.partition(":")[0] in self.copied
        return self.writes.nodes.prefix + name if is_copied else name

    def end(self, op: Op, results: list[Any]) -> list[Any]:
        """Waits for the chief, and takes its values for what is fetched after a write.

        So all workers stop at the same count.
        """
        news = None
        if op.group.is_chief:
            news = self.writes.names, {name: results[i] for i, name in self._reads.items() if name}
        own = news, self._state.first_batches
        said, batches = zip(*gather_from_active(op.group, own, _KIND, (_KIND, op.record.place)))
        first_batches.refuse_equal(op.group, batches)
        for names, values in filter(None, said):
            own_writes = self.writes.names - names
            if own_writes:
                raise MismatchError(
                    f"this worker changes {min(own_writes)} in a synchronous step, and the chief "
                    "does not. Only the chief changes a ps in such a step: do it in a Session.run "
                    "of its own."
                )
            for index, name in self._reads.items():
                results[index] = values.get(name, results[index])
        return results


class _Loaded:
    """A step's nodes in one Session."""

    def __init__(self, step: _Step, sess: BaseSession, observer: OnceAStep) -> None:
        self._step, self._sess = step, weakref.proxy(sess)
        self._callables: dict[tuple[bytes, bool], Any] = {}
        if step.copied:
            compat.extend_session(sess, step.writes.nodes.graph_def)
        self.statistics = None
        if step.statistics:
            on_ps, own = [op.node_def for op in step.statistics], step.own_statistics
            self.statistics = OwnStatistics(
                self._sess, step.collectives[0], on_ps, own, observer.statistics_ahead
            )
            containers.note_resources(observer.state, own)
        device, nodes = observer.group.cpu_device, Extension()
        self._stand_ins = {
            f"{arrival.name}:0": lookups.add_distinct(nodes, gather, device)
            for arrival, gather in step.lookups.items()
        }
        if self._stand_ins:
            compat.extend_session(sess, nodes.graph_def)
        self._copies = None
        if step.copies is not None:
            given = step.copies, device, observer.container, step.name_here
            self._copies = copies.Copies(self._sess, *given)
            containers.note_resources(observer.state, self._copies.variables)

    def run(self, may_use_copies: bool, call: RunCall) -> list[Any]:
        run_options = call.run_options()
        uses_copies = may_use_copies and self._are_copies_current()
        key = run_options.SerializeToString(), uses_copies
        if key not in self._callables:
            self._callables[key] = self._make_callable(run_options, uses_copies)
        return self._callables[key](*call.feeds.values())

    def _are_copies_current(self) -> bool:
        try:
            return self._copies is not None and self._copies.make_current()
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return False  # A variable has no value on the ps, as the step itself will say.

    def _make_callable(self, run_options: tf.RunOptions, uses_copies: bool) -> SessionCallable:
        step, stand_ins = self._step, dict(self._stand_ins)
        fed, fetched, targets = (
            [step.name_here(end.name) for end in ends]
            for ends in (step.fed, step.fetches, step.targets)
        )
        if uses_copies and self._copies is not None:
            stand_ins.update(self._copies.stand_ins)
            targets += self._copies.targets
        return compat.callable_of(self._sess, fed, fetched, targets, run_options, stand_ins)


def _takes_input(op: Operation) -> bool:
    """Whether a worker that does not apply the update could not run this op of it unnoticed."""
    return op.type == "Placeholder" or (op.op_def.is_stateful and job_of(op) != "ps")


def _way(arrival: Operation, source: Operation) -> list[Operation]:
    """The ops by which a value comes from its variable."""
    found = [arrival]
    while found[-1] is not source:
        found.append(found[-1].inputs[0].op)
    return [*found, source.inputs[0].op]


def _read_by(tensor: Tensor) -> str | None:
    """The name of the variable whose value it is, if any."""
    op = ancestry.origin(tensor)
    op = ancestry.written_by(op) if ancestry.is_write(op) else op
    return op.name if op.type in ancestry.VARIABLES else None
