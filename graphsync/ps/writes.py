"""Finds the writes to a ps that one process would make once in a step, and takes them out."""

from __future__ import annotations

import enum
from typing import Any, Mapping, Sequence, Set, Union

from graphsync.analysis import ancestry, provenance
from graphsync.compat import Graph, Operation, Tensor, tf
from graphsync.ops.lowering.extension import Extension

_INPUTS = ("Placeholder", "PyFunc", "IteratorGetNext", "QueueDequeue")
_PLAIN_ASSIGNMENTS = ("Assign", "AssignVariableOp")


class _Source(enum.Enum):
    """What a value in a function is computed from, besides variables."""

    OWN_DATA = "this worker's input"
    REDUCED = "the result of a collective"


_Sources = Set[Union[str, _Source]]  # A string is the name of a variable on a ps.


class SingleWrites:
    """The writes to a ps among the `ops` of one step that only the chief makes.

    A write that adds a worker's own rows to a total is not one of them.
    """

    def __init__(self, graph: Graph, ops: set[Operation], on_ps: set[Operation]) -> None:
        writes = [op for op in ops if ancestry.is_write(op) and ancestry.written_by(op) in on_ps]
        self.ops = set(writes) - _adding_own_data(writes)
        self.names = {ancestry.written_by(op).name for op in self.ops}  # Of their variables.
        self.nodes = Extension()
        self._graph = graph
        self._callers: dict[Operation, tf.NodeDef] = {}  # V2 conds, loops and calls, without them.
        for op in [op for op in ops if ancestry.calls_functions(op.type)]:
            if any(t.dtype == tf.resource and ancestry.origin(t) in on_ps for t in op.inputs):
                self._look_into(op, on_ps)
        self.ops.update(self._callers)

    def copy(self, ops: set[Operation], keeps_writes: bool) -> None:
        """Adds these to the `nodes`. With any op, they include all that follows it."""
        prefix, names = self.nodes.prefix, {op.name for op in ops}
        for op in ops:
            node = self.nodes.copy(op, lambda name: prefix + name if name in names else name)
            if keeps_writes:
                continue
            if op in self._callers:
                for key, value in self._callers[op].attr.items():
                    node.attr[key].CopyFrom(value)
            elif op in self.ops:  # It only passes its variable on, once its value is there.
                node.op, node.input[1:] = "Identity", list(map(_as_control, node.input[1:]))
                node.device = ancestry.written_by(op).device
                node.ClearField("attr")
                node.attr["T"].type = op.inputs[0].dtype.base_dtype.as_datatype_enum

    def _look_into(self, op: Operation, on_ps: set[Operation]) -> None:
        sources: list[_Sources] = []
        for tensor, found in zip(op.inputs, provenance.of(list(op.inputs))):
            if tensor.dtype == tf.resource and ancestry.origin(tensor) in on_ps:
                sources.append({ancestry.origin(tensor).name})
            elif found.reductions:
                sources.append({_Source.REDUCED})
            else:
                sources.append({_Source.OWN_DATA} if _reads_input(tensor) else set())
        node = op.node_def
        if self._edit_call(node, sources):
            self._callers[op] = node

    def _edit_call(self, node: tf.NodeDef, sources: Sequence[_Sources]) -> bool:
        """Has the node call functions without the writes. Returns whether there were any."""

        def edit(function: Any) -> bool:
            names = [arg.name for arg in function.signature.input_arg]
            given = sources[len(sources) - len(names) :]  # A cond's first input is its predicate.
            return self._edit_function(function, dict(zip(names, given)))

        return self.nodes.edit_functions(node, self._graph, edit)

    def _edit_function(self, function: Any, arguments: Mapping[str, _Sources]) -> bool:
        known, has_changed = dict(arguments), False
        for node in function.node_def:  # They are in the order of building.
            inputs = [name.partition(":")[0] for name in node.input if not name.startswith("^")]
            sources = [known.get(name, set()) for name in inputs]
            known[node.name] = set().union(*sources)
            if node.op.startswith(_INPUTS):
                is_ours = "Py" in node.op and node.attr["token"].s.startswith(b"graphsync")
                known[node.name] = {_Source.REDUCED if is_ours else _Source.OWN_DATA}
            elif ancestry.calls_functions(node.op):
                has_changed |= self._edit_call(node, sources)
            elif ancestry.is_write_type(node.op) and _is_single(node.op, sources):
                self.names.update(map(str, sources[0]))
                waits = [_as_control(name) for name in node.input]
                node.op, node.input[:] = "NoOp", [w for w in waits if w[1:] not in arguments]
                node.ClearField("attr")
                has_changed = True
        return has_changed


def _as_control(name: str) -> str:
    return "^" + name.lstrip("^").partition(":")[0]


def _is_single(op_type: str, sources: Sequence[_Sources]) -> bool:
    """For a write in a function, the counterpart of `_adding_own_data`."""
    variable, values = sources[0], set().union(*sources[1:])
    if len(variable) != 1 or variable & set(_Source):
        return False
    if op_type in _PLAIN_ASSIGNMENTS or _Source.REDUCED in values:
        return True
    return "Assign" in op_type and (bool(variable & values) or _Source.OWN_DATA not in values)


def _adding_own_data(writes: Sequence[Operation]) -> set[Operation]:
    """The writes that add a worker's own rows to a total, as one process would for all rows."""
    adding = [op for op in writes if op.type not in _PLAIN_ASSIGNMENTS]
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
        if op.type.startswith(_INPUTS):
            return True
        if op not in seen and not op.type.endswith("Switch"):
            stack += [source.op for source in op.inputs]
        elif op not in seen:
            stack.append(op.inputs[0].op)
        seen.add(op)
    return False
