"""Has a synchronous step change the state on a ps once, as one process would.

A run that reduces gradients may also move a counter or an average. The chief does that. The other
workers run a copy of the graph's end that lacks those writes, and all then wait for the chief.
"""

from __future__ import annotations

import functools
import uuid
from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, provenance
from graphsync.compat import Operation, Tensor, tf
from graphsync.ops.allgather import gather_from_active
from graphsync.ops.lowering import runs
from graphsync.ops.lowering.graph_state import GraphState
from graphsync.runtime.group import Group
from graphsync.util.errors import MismatchError

_KIND = "the end of a step"
_MOST_STEPS = 256  # Some scripts build a new op for every run.


class OnceAStep(runs.Observer):
    def __init__(self, group: Group, state: GraphState) -> None:
        super().__init__(group, state)
        self._steps: dict[tuple[Any, ...], _Step] = {}

    def reroute(self, run: compat.Run) -> compat.Run:
        return functools.partial(self._run, run)

    def _run(self, run: compat.Run, sess: Any, handle: Any, *given: Any) -> Any:
        targets, fetches, feeds, options, _ = given
        key = (*map(id, targets), None, *map(id, fetches), *compat.feeds_by_name(feeds))
        if key not in self._steps:
            if len(self._steps) > _MOST_STEPS:
                self._steps.clear()
            self._steps[key] = _Step(self.state, targets, fetches, feeds)
        step = self._steps[key]
        if not step.collectives or handle is not None:
            return run(sess, handle, *given)
        posts = [op.record.posts for op in step.collectives]
        if step.writes and not step.collectives[0].group.is_chief:
            results = step.run_without_writes(sess, feeds, options)
        else:
            results = run(sess, handle, *given)
        for op, before in zip(step.collectives, posts):
            if op.record.posts != before:  # With accumulate=, most passes do not communicate.
                return step.end(op, list(results))
        return results


class _Step:
    """The runs with certain targets, fetches and feeds."""

    def __init__(self, state: GraphState, targets: Any, fetches: Any, feeds: Any) -> None:
        self._targets, self._fetches = list(targets), list(fetches)
        self._fed = list(map(compat.fed_tensor, feeds))
        self._ops = ancestry.ancestors([*targets, *fetches], ancestry.cut_by(self._fed))
        marked = provenance.reductions_by_op(state.graph)
        reductions = [marked[op] for op in self._ops & set(marked) if marked[op].by_hand is None]
        collectives = {reduction.ops[0] for reduction in reductions if reduction.ops}
        self.collectives = sorted(collectives, key=lambda op: op.record.place)
        saved = state.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        on_ps = {v.op for v in saved if tf.DeviceSpec.from_string(v.device).job == "ps"}
        writes = [op for op in self._ops if collectives and ancestry.is_write(op)]
        writes = [op for op in writes if ancestry.written_by(op) in on_ps]
        self.writes = set(writes) - _adding_own_data(writes)
        self._names = {ancestry.written_by(op).name for op in self.writes}
        self._changed = ancestry.descendants(self.writes, self._ops)
        self._reads = {i: _read_by(t) for i, t in enumerate(fetches) if t.op in self._changed}

    def run_without_writes(self, sess: Any, feeds: Any, options: Any) -> list[Any]:
        copies = vars(sess).setdefault("_graphsync_copies", {})
        if self not in copies:
            prefix = f"graphsync_step_{uuid.uuid4().hex}/"
            compat.extend_session(sess, self._copy(prefix))
            copies[self] = prefix, {}
        prefix, callables = copies[self]
        run_options = compat.run_options(options)
        key = run_options.SerializeToString()
        if key not in callables:
            fed, fetched, targets = [
                [prefix * (getattr(end, "op", end) in self._changed) + end.name for end in ends]
                for ends in (self._fed, self._fetches, self._targets)
            ]
            callables[key] = compat.callable_of(sess, fed, fetched, targets, run_options)
        return compat.with_errors_of(sess, callables[key], *feeds.values())

    def _copy(self, prefix: str) -> tf.GraphDef:
        graph_def, names = tf.GraphDef(), {op.name for op in self._changed}
        for op in self._changed:
            node = graph_def.node.add()
            node.CopyFrom(op.node_def)
            if op in self.writes:  # It only passes its variable on, once its value is there.
                others = [*(tensor.op for tensor in list(op.inputs)[1:]), *op.control_inputs]
                node.op, node.input[1:] = "Identity", [f"^{other.name}" for other in others]
                node.device = ancestry.written_by(op).device
                node.ClearField("attr")
                node.attr["T"].type = op.inputs[0].dtype.base_dtype.as_datatype_enum
            node.name = prefix + op.name
            for index, name in enumerate(node.input):
                if name.lstrip("^").partition(":")[0] in names:
                    node.input[index] = "^" * name.startswith("^") + prefix + name.lstrip("^")
        return graph_def

    def end(self, op: Any, results: list[Any]) -> list[Any]:
        """What is fetched after a write is the chief's, so all workers stop at the same count."""
        news = None
        if op.group.is_chief:
            news = self._names, {name: results[i] for i, name in self._reads.items() if name}
        for names, values in gather_from_active(op.group, news, _KIND, (_KIND, op.record.place)):
            for name in sorted(self._names - names):
                raise MismatchError(
                    f"this worker changes {name} in a synchronous step, and the chief does not. "
                    "Only the chief changes a ps in such a step: do it in a Session.run of its own."
                )
            for index, name in self._reads.items():
                results[index] = values.get(name, results[index])
        return results


def _adding_own_data(writes: Sequence[Operation]) -> set[Operation]:
    """Those that add a worker's own rows to a total, which one process would do for all rows."""
    adding = [op for op in writes if op.type not in ("Assign", "AssignVariableOp")]
    adding = [op for op in adding if "Assign" not in op.type or not ancestry.reads_itself(op)]
    given = [(op, t) for op in adding for t in list(op.inputs)[1:] if t.dtype != tf.resource]
    found = list(zip(given, provenance.of([tensor for _, tensor in given])))
    reduced = {op for (op, _), each in found if each.reductions}
    return {
        op
        for (op, tensor), each in found
        if op not in reduced and ("Assign" not in op.type or _reads_input(tensor))
    }


def _reads_input(tensor: Tensor) -> bool:
    seen, stack = set(), [tensor.op]
    while stack:
        op = stack.pop()
        if op.type.startswith(("Placeholder", "PyFunc", "IteratorGetNext", "QueueDequeue")):
            return True
        if op not in seen and not op.type.endswith("Switch"):
            stack += [source.op for source in op.inputs]
        elif op not in seen:
            stack.append(op.inputs[0].op)
        seen.add(op)
    return False


def _read_by(tensor: Tensor) -> str | None:
    """The name of the variable whose value it is, if any."""
    op = ancestry.origin(tensor)
    op = ancestry.written_by(op) if ancestry.is_write(op) else op
    return op.name if op.type in ancestry.VARIABLES else None
