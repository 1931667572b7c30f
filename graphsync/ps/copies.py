"""Keeps a copy of the dense variables on each worker, so that a step need not read them from a ps.

The ps has the true values, and the chief updates them in every step. Each worker repeats that
update on its copies, from the same reduced gradients. Before a step it compares their fingerprints
with the ps's, and reads again what differs. So a write from anywhere reaches it, and a wrong
repeat costs only time.
"""

from __future__ import annotations

from typing import Callable, Collection, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import ancestry
from graphsync.compat import BaseSession, Operation, tf
from graphsync.ops import variables
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.extension import Extension
from graphsync.ps import limits
from graphsync.ps.arrivals import is_read
from graphsync.ps.limits import job_of

_SMALL_BYTES = 256  # A counter or a rate, which scripts set between steps.
_MOST_MISSES = 4  # After so many steps in a row, the repeated update is taken to be wrong.


class Plan(NamedTuple):
    reads: Mapping[Operation, Operation]  # For an op in which a variable arrives, that variable.
    held: Sequence[Operation]  # The variables that have copies: those, and their optimizer's.
    update: Collection[Operation]  # The ops that a worker repeats.
    unchanged: Collection[Operation]  # Those that follow no write, and so may run as they are.


def plan(
    ops: set[Operation],
    forward: set[Operation],
    arrivals: Mapping[Operation, Operation],
    statistics: Collection[Operation],
) -> Plan | None:
    """What to copy and what to repeat for a step, or None if copies are of no use.

    `ops` are the chief's. Of those, `forward` lead to the reduced gradients.
    The variables in `statistics` have copies already, and so has all that follows them.
    """
    writes: dict[Operation, list[Operation]] = {}
    for op in sorted(filter(ancestry.is_write, ops), key=compat.serial_number):
        writes.setdefault(ancestry.written_by(op), []).append(op)
    reads = {op: source.inputs[0].op for op, source in arrivals.items() if is_read(source)}
    reads = {op: variable for op, variable in reads.items() if _can_be_copied(variable, writes)}
    on_ps = {op for op in ops if job_of(op) == "ps"}
    changing = [*statistics, *filter(ancestry.is_write, on_ps)]
    changing += [op for op in ops if ancestry.calls_functions(op.type) and op.op_def.is_stateful]
    changed = ancestry.descendants(changing, ops)
    from_ps = ancestry.descendants(on_ps - forward, ops) | changed
    update = _find_update(set(reads.values()), writes, from_ps - forward)
    if not reads or update is None:
        return None
    held = sorted((op for op in update if op.type in ancestry.VARIABLES), key=compat.serial_number)
    return Plan(reads, held, update.difference(held), ops - changed)


def _can_be_copied(variable: Operation, writes: dict[Operation, list[Operation]]) -> bool:
    dtype = variable.get_attr("dtype")
    if any("Sparse" in op.type or "Scatter" in op.type for op in writes.get(variable, ())):
        return False
    is_number = dtype.is_floating or dtype.is_integer
    return is_number and 0 < variables.bytes_held_by(variable) < limits.MESSAGE_BYTES


def _find_update(
    wanted: set[Operation], writes: dict[Operation, list[Operation]], from_ps: set[Operation]
) -> set[Operation] | None:
    """The `wanted` variables, and what a worker must repeat to keep them current.

    None if it cannot.
    """
    found: set[Operation] = set()
    stack = list(wanted)
    while stack:
        op = stack.pop()
        if op in found:
            continue
        found.add(op)
        if op.type in ancestry.VARIABLES:
            if job_of(op) != "ps" or not _can_be_copied(op, writes):
                return None
            stack += writes.get(op, ())
            continue
        has_state = op.op_def.is_stateful and op.type != "ReadVariableOp"
        if op.type.endswith("Enter") or (has_state and not ancestry.is_write(op)):
            return None
        # A cond's constants wait for its pivot. Any other wait is only a matter of order.
        pivots = [each for each in op.control_inputs if _is_pivot(each)]
        for source in [*(tensor.op for tensor in op.inputs), *pivots]:
            is_variable = source.type in ancestry.VARIABLES and job_of(source) == "ps"
            if is_variable or is_read(source) or source in from_ps:
                stack.append(source)
    return found


def _is_pivot(op: Operation) -> bool:
    return op.type == "Identity" and op.inputs[0].op.type == "Switch"


class Copies:
    """The nodes for one plan, in one Session."""

    def __init__(
        self,
        sess: BaseSession,
        wanted: Plan,
        device: str,
        container: str,
        rename: Callable[[str], str],
    ) -> None:
        """`rename` gives the name under which this worker runs an op of the forward pass."""
        self.stand_ins: dict[str, str] = {}  # For a tensor of the script's, the one to use.
        self.variables: list[tf.NodeDef] = []
        self._device, self._nodes, self._misses = device, Extension(), 0
        self._has_values = False
        copies = {op: self._copy_variable(op, container) for op in wanted.held}
        read = set(wanted.reads.values())
        snapshots = {op: self._snapshot(copies[op]) for op in wanted.held if op in read}
        for arrival, variable in wanted.reads.items():
            self.stand_ins[f"{arrival.name}:0"] = f"{snapshots[variable]}:0"
        self.targets = self._repeat(wanted, snapshots, rename)
        small = [op for op in wanted.held if variables.bytes_held_by(op) <= _SMALL_BYTES]
        checked = [op for op in wanted.held if op in read or op in small]
        self._is_small = np.array([op in small for op in checked])
        prints = [self._fingerprints([op.node_def for op in checked])]
        prints.append(self._fingerprints([copies[op] for op in checked]))
        loads = {op: self._nodes.assign(copies[op], self._nodes.read(op.node_def)) for op in copies}
        compat.extend_session(sess, self._nodes.graph_def)
        self._check = extension.make_callable(sess, fetches=prints)
        self._load_all = extension.make_callable(sess, targets=list(loads.values()))
        self._load_small = extension.make_callable(
            sess, targets=[loads[op] for op in small or loads]
        )

    def _copy_variable(self, op: Operation, container: str) -> tf.NodeDef:
        """The node of a variable's copy.

        By its shared name, every kind of step finds the same one.
        """
        node = self._nodes.copy(op)
        extension.place(node, self._device)
        node.attr["container"].s, node.attr["shared_name"].s = container.encode(), op.name.encode()
        self.variables.append(node)
        return node

    def _snapshot(self, copy: tf.NodeDef) -> str:
        """A read of the copy that, unlike a ref variable's own, does not change with the update."""
        read = self._nodes.read(copy)
        if copy.op == "VarHandleOp":
            return read
        return self._nodes.add("DeepCopy", [read], self._device, T=extension.dtype_of(copy))

    def _repeat(
        self, wanted: Plan, snapshots: dict[Operation, str], rename: Callable[[str], str]
    ) -> list[str]:
        """Adds the nodes that repeat the update on the copies, and returns their writes."""
        copied, writes = {op.name for op in [*wanted.update, *wanted.held]}, []

        def name_here(name: str) -> str:
            return self._nodes.prefix + name if name in copied else rename(name)

        for op in wanted.update:
            node = self._nodes.copy(op, name_here)
            extension.place(node, self._device if job_of(op) == "ps" else op.device)
            del node.input[len(op.inputs) :]
            node.input.extend(f"^{name_here(before.name)}" for before in _awaited(op, wanted))
            if ancestry.is_write(op):
                writes.append(node.name)
                if ancestry.written_by(op) in snapshots:
                    node.input.append("^" + snapshots[ancestry.written_by(op)])
        return writes

    def _fingerprints(self, held: Sequence[tf.NodeDef]) -> str:
        """A row for each variable. They are joined on each ps, as every tensor costs a call."""
        nodes = self._nodes
        by_device: dict[str, dict[int, str]] = {}
        for place, variable in enumerate(held):
            device, dtype = variable.device, extension.dtype_of(variable)
            row = nodes.reshape(nodes.read(variable), dtype, [1, -1], device)
            method = nodes.constant("farmhash64", device, tf.string)
            mark = nodes.add("Fingerprint", [row, method], device, T=dtype)
            by_device.setdefault(device, {})[place] = mark
        parts = [nodes.concat(list(own.values()), tf.uint8, at) for at, own in by_device.items()]
        order = np.argsort([place for own in by_device.values() for place in own])
        inputs = [nodes.concat(parts, tf.uint8, self._device), nodes.constant(order, self._device)]
        return nodes.add("Gather", inputs, self._device, Tparams=tf.uint8, Tindices=tf.int32)

    def make_current(self) -> bool:
        """Reads again what differs from the ps.

        Returns whether the copies are still worth using.
        """
        if self._misses >= _MOST_MISSES:
            return False
        if not self._has_values:
            self._load_all()
            self._has_values = True
            return True
        differs = np.not_equal(*self._check()).any(axis=1)
        if differs[~self._is_small].any():
            self._misses += 1
            self._load_all()
            return True
        self._misses = 0
        if differs.any():
            self._load_small()
        return True


def _awaited(op: Operation, wanted: Plan) -> list[Operation]:
    """The op's control inputs. In place of one that must not run here, what that one waits for."""
    found, seen, stack = [], set(), list(op.control_inputs)
    while stack:
        before = stack.pop()
        if before in seen:
            continue
        seen.add(before)
        is_here = before in wanted.unchanged and job_of(before) != "ps"
        if is_here or before in wanted.update or _is_pivot(before):
            found.append(before)
        else:
            stack += before.control_inputs
    return found
