"""Builds an optimizer's update again, so that each worker does its share of it.

reduce-scatter the gradients ─► clip and update a share ─► all-gather the weights

The optimizer has built its ops as for one process, and those never run. A copy of an elementwise
op works on flat shares. A sum of all elements is finished by an all-reduce, and any other op gets
its inputs all-gathered, which is slow and always right.
"""

from __future__ import annotations

from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import ancestry, op_types, provenance
from graphsync.compat import Operation, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.allgather import Allgather
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import lower, runs
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.reducescatter import Reducescatter
from graphsync.runtime.group import Group
from graphsync.training import buckets, drift, slots
from graphsync.training.backpressure import Backpressure

_ELEMENTWISE = {*op_types.ELEMENTWISE, "Select", "ReadVariableOp"}
_KIND = "sharded_update"


def check(group: Group, owners: Sequence[Variable]) -> None:
    obstacles = {
        "group=": group is not group.job_group,
        "variables on a ps": any(map(variables.is_on_ps, owners)),
        "variables that are allowed to drift": any(map(provenance.may_drift, owners)),
        "a tf.distribute strategy": tf.distribute.has_strategy(),
        "eager code, or a cond, loop or function around apply_gradients": (
            tf.executing_eagerly() or not compat.is_at_top_level()
        ),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ValueError(f"shard=True cannot go with {obstacle}: leave it out")


class ShardedUpdate:
    """A copy of an optimizer's update that works on shares.

    Of the ops that `ends` need, the optimizer has built those after the graph's `version`.
    """

    def __init__(
        self,
        group: Group,
        ends: Sequence[Operation | Tensor],
        version: int,
        trained: Sequence[Variable],
    ) -> None:
        """`trained` are the variables that have dense gradients."""
        self._group, self._ends, self._version, self._trained = group, ends, version, trained
        self._graph = graph = tf.get_default_graph()
        self._observer = runs.observer(slots.ShardedSlots, group)
        marked = provenance.reductions_by_op(graph)
        self._origins = {op: r for op, r in marked.items() if op in r.sources}
        ops = ancestry.ancestors(ends, set(self._origins))
        needed = {source for op in ops for source in ancestry.sources_of(op)}
        self._gradients = [op for op in self._origins if op in needed]
        writes = [op for op in ops if self._is_new(op) and ancestry.is_write(op)]
        # By the tensor that each stands for. One of a resource variable is its handle.
        self._shares: dict[Any, Tensor] = self._shard_slots(writes)
        self._wholes: dict[Any, Tensor] = {}
        self._copies: dict[Operation, Operation] = {}
        users = [op for op in ops if any(_key(t) in self._shares for t in op.inputs)]
        changed = ancestry.descendants([*self._gradients, *users, *writes], ops) & ops
        self._todo = sorted(changed, key=compat.serial_number)
        self._sources = {op: ancestry.sources_of(op) for op in changed}
        self._to_gather: dict[Any, Tensor] = {}
        self._to_sum: dict[Any, Tensor] = {}
        self._buffers: dict[Operation, Variable] = {}
        self._order = Backpressure(group)
        self._gather: Any = None
        self.reductions: list[provenance.Reduction] = []  # The reduce-scatters.

    def _is_new(self, op: Operation) -> bool:
        return compat.serial_number(op) > self._version

    def _is_shared_out(self, shape: tf.TensorShape) -> bool:
        """Whether each worker gets some of its elements. A smaller weight is updated whole."""
        return (shape.num_elements() or 0) >= self._group.size()

    def _shard_slots(self, writes: Sequence[Operation]) -> dict[Any, Tensor]:
        """A slot is what the optimizer has made in a weight's shape, and changes densely."""
        shapes = {variables.shape_of(v) for v in self._trained if self._is_shared_out(v.shape)}
        known = self._observer.slots
        found = {
            v.op: v
            for key in (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
            for v in self._graph.get_collection(key)
            if self._is_new(v.op) and variables.shape_of(v) in shapes
        }
        trained = {v.op for v in self._trained}
        dense: set[Operation] = set()
        others: set[Operation] = set()
        for op in writes:
            linked = {ancestry.written_by(op), *map(ancestry.origin, filter(_is_link, op.inputs))}
            is_dense = op.type in op_types.ASSIGNMENTS or (
                op.type in op_types.UPDATES and linked <= {*trained, *found, *known}
            )
            (dense if is_dense else others).update(linked)
        with tf.init_scope(), tf.name_scope("graphsync_slots"):
            for op in filter((dense - others).__contains__, found):
                known[op] = slots.Slot(self._group, found[op])
        return {(op, 0): slots.link_of(slot.share) for op, slot in known.items()}

    def build(self) -> Operation:
        with tf.name_scope("graphsync_" + _KIND):
            self._scatter()
            while self._copy_what_is_ready():
                self._sum_parts()
                self._gather_shares()
            self._order.hold_back()
            return tf.group(self._controls([getattr(end, "op", end) for end in self._ends]))

    def watch(self, train_op: Operation, counted: Sequence[provenance.Reduction]) -> None:
        if self._gather is not None:
            self._observer.add_update(train_op, self._gather, self._trained, counted)

    # The collectives, in one order on all workers.

    def _scatter(self) -> None:
        """A bucket's weights are gathered before the next bucket starts, while it is in cache."""
        for origin in dict.fromkeys(map(self._origins.__getitem__, self._gradients)):
            self.reductions.append(provenance.Reduction(self._group))
            self.reductions[-1].variables = origin.variables
            ops = [op for op in self._gradients if self._origins[op] is origin]
            for bucket in self._buckets([op.outputs[0] for op in ops]):
                self._scatter_bucket(origin, [ops[index] for index in bucket])
                self._copy_what_is_ready()
                self._gather_shares()
        drift.watch(self._group, self.reductions, self._trained)

    def _scatter_bucket(self, origin: provenance.Reduction, ops: Sequence[Operation]) -> None:
        collective, sent = Reducescatter(self._group, origin.options.op, None, "gradients"), []
        collective.context = origin.ops[0].collective.context
        collective.reduction = reduction = self.reductions[-1]
        for gradient in map(origin.sources.__getitem__, ops):
            with compat.placed_on(gradient.device or self._group.device):
                flat = tf.reshape(gradient, [-1])
                sent.append(tf.cast(flat, origin.options.wire_dtype(flat.dtype)))
        for op, share in zip(ops, self._lower(collective, sent)):
            self._shares[op, 0] = share = tf.cast(share, op.outputs[0].dtype)
            self._copies[op] = share.op
            provenance.mark([share], reduction)

    def _sum_parts(self) -> None:
        parts, self._to_sum = self._to_sum, {}
        if parts:
            totals = self._lower(Allreduce(self._group, "sum", None, _KIND), [*parts.values()])
            for key, total in zip(parts, totals):
                self._wholes[key] = tf.reshape(total, _tensor(key).shape)

    def _gather_shares(self) -> None:
        shares, self._to_gather = list(self._to_gather.items()), {}
        for bucket in self._buckets([_tensor(key) for key, _ in shares]):
            given = [tf.identity(shares[index][1]) for index in bucket]
            for index, flat in zip(bucket, self._lower(Allgather(self._group, None, _KIND), given)):
                key = shares[index][0]
                self._wholes[key] = tf.reshape(flat, _shape(_tensor(key)))
            self._gather = state_of().ops[-1]

    def _buckets(self, wholes: Sequence[Tensor]) -> list[list[int]]:
        sizes = {i: 4 * _shape(whole).num_elements() for i, whole in enumerate(wholes)}
        return buckets.plan(self._group, sizes, buckets.usual_bytes(self._group))

    def _lower(self, collective: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._order.next_bucket(tensors if collective.reduction else []) as on_built:
            return lower.lower(collective, tensors, on_built)

    # The ops.

    def _copy_what_is_ready(self) -> bool:
        """Returns whether any is left."""
        waiting = {op for op in self._gradients if op not in self._copies}
        for op in self._todo:
            if not waiting.isdisjoint(self._sources[op]) or not self._copy(op):
                waiting.add(op)
        self._todo = [op for op in self._todo if op in waiting]
        return bool(self._todo)

    def _copy(self, op: Operation) -> bool:
        """Returns whether it is done, or else has to wait for a collective."""
        is_flow = compat.is_in_control_flow(op) or op.type.endswith(ancestry.CONTROL_FLOW)
        is_pure = not op.op_def.is_stateful or op.type == "CheckNumerics"
        is_read = op.type == "ReadVariableOp"
        if not self._is_new(op) and (is_flow or ancestry.is_write(op) or not (is_pure or is_read)):
            return True  # The script's own op runs as it is, from an all-reduce.
        if is_flow:
            raise _refusal(op, "is part of a cond or a loop")
        has_share = any(_key(tensor) in self._shares for tensor in op.inputs)
        with compat.placed_on(op.device):
            if has_share and op.type in op_types.UPDATES and self._updates_shares(op):
                return self._update(op)
            if has_share and self._stays_sharded(op):
                self._note(op, self._clone(op, list(map(self._share, op.inputs))), self._shares)
                return True
            if has_share and _sums_all(op) and _key(op.inputs[0]) in self._shares:
                return self._sum(op)
            wholes = [self._whole(op, tensor) for tensor in op.inputs]
            inputs = [tensor for tensor in wholes if tensor is not None]
            if len(inputs) == len(wholes):
                self._note(op, self._clone(op, inputs), self._wholes)
            return op in self._copies

    def _updates_shares(self, op: Operation) -> bool:
        own_slots = filter(_is_link, list(op.inputs)[1:])
        are_sharded = all(_key(slot) in self._shares for slot in own_slots)
        return are_sharded and _is_elementwise(op) and self._is_shared_out(_shape(op.inputs[0]))

    def _stays_sharded(self, op: Operation) -> bool:
        if op.type in op_types.ASSIGNMENTS:
            return _key(op.inputs[0]) in self._shares and _is_elementwise(op)
        return op.type in _ELEMENTWISE and _is_elementwise(op)

    def _sum(self, op: Operation) -> bool:
        if (op, 0) in self._wholes:
            self._copies[op] = self._wholes[op, 0].op
            return True
        if (op, 0) in self._to_sum:
            return False
        with tf.control_dependencies(self._controls(op.control_inputs)):
            add_up = tf.nn.l2_loss if op.type == "L2Loss" else tf.reduce_sum
            self._to_sum[op, 0] = add_up(self._shares[_key(op.inputs[0])])
        return False

    def _update(self, op: Operation) -> bool:
        """Its kernel changes a variable in place, so the weight's share passes through one."""
        link, variable = self._wholes.get(_key(op.inputs[0]), op.inputs[0]), ancestry.written_by(op)
        dtype, key = variable.get_attr("dtype"), (op, None)
        if key in self._wholes:
            assigned = slots.replace(link, self._wholes[key])
            with tf.control_dependencies([assigned]):
                emptied = slots.replace(slots.link_of(self._buffers[op]), tf.zeros([0], dtype))
            with tf.control_dependencies([emptied]):
                done = tf.raw_ops.RefIdentity(input=link).op if op.outputs else tf.no_op()
            self._note(op, done, self._wholes)
            return True
        others = list(map(self._share, list(op.inputs)[1:]))
        with tf.init_scope():
            open_shape = {"validate_shape": False, "shape": tf.TensorShape(None)}
            self._buffers[op] = slots.variable_like(variable, tf.zeros([0], dtype), **open_shape)
        buffer = slots.link_of(self._buffers[op])
        before = self._controls(op.control_inputs) + [t.op for t in others if not _is_link(t)]
        with tf.control_dependencies([each for each in before if _is_here(each)]):
            length = _shape(op.inputs[0]).num_elements()
            loaded = slots.replace(buffer, slots.own_part(self._group, _read(link, dtype), length))
        with tf.control_dependencies([loaded]):
            updated = self._clone(op, [buffer, *others])
        with tf.control_dependencies([updated]):
            self._to_gather[key] = _read(updated.outputs[0] if op.outputs else buffer, dtype)
        return False

    def _share(self, tensor: Tensor) -> Tensor:
        key, length = _key(tensor), _shape(tensor).num_elements()
        if key in self._shares:
            return self._shares[key]
        whole = self._wholes.get(key, tensor)
        return whole if _shape(tensor).ndims == 0 else slots.own_part(self._group, whole, length)

    def _whole(self, user: Operation, tensor: Tensor) -> Tensor | None:
        key = _key(tensor)
        if key in self._wholes or key not in self._shares:
            return self._wholes.get(key, tensor)
        is_changed = ancestry.is_write(user) and tensor is user.inputs[0]
        if tensor.dtype == tf.resource or is_changed:
            raise _refusal(user, "uses a slot in a way that cannot be sharded")
        self._to_gather[key] = self._shares[key]
        return None

    def _controls(self, ops: Sequence[Operation]) -> list[Operation]:
        return [op for op in (self._copies.get(op, op) for op in ops) if _is_here(op)]

    def _clone(self, op: Operation, inputs: Sequence[Tensor]) -> Operation:
        attrs = {key: value for key, value in op.node_def.attr.items() if key != compat.COLOCATION}
        dtypes, name = [tensor.dtype for tensor in op.outputs], op.name.lstrip("_")
        with tf.control_dependencies(self._controls(op.control_inputs)):
            return tf.get_default_graph().create_op(
                op.type, list(inputs), dtypes, name=name, attrs=attrs
            )

    def _note(self, op: Operation, copy: Operation, table: dict[Any, Tensor]) -> None:
        self._copies[op] = copy
        table.update(zip(map(_key, op.outputs), copy.outputs))


def _key(tensor: Tensor) -> tuple[Operation, int]:
    return tensor.op, tensor.value_index


def _tensor(key: tuple[Operation, int | None]) -> Tensor:
    """With no port, the variable that the op changes."""
    op, port = key
    return op.inputs[0] if port is None else op.outputs[port]


def _is_link(tensor: Tensor) -> bool:
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def _is_here(op: Operation) -> bool:
    """A v2 cond is a graph of its own, and has waited for the ops outside."""
    return op.graph is tf.get_default_graph()


def _shape(tensor: Tensor) -> tf.TensorShape:
    if tensor.dtype == tf.resource and ancestry.origin(tensor).type == "VarHandleOp":
        return tf.TensorShape(ancestry.origin(tensor).get_attr("shape"))
    return tensor.shape


def _read(link: Tensor, dtype: tf.DType) -> Tensor:
    is_resource = link.dtype == tf.resource
    return (
        tf.raw_ops.ReadVariableOp(resource=link, dtype=dtype) if is_resource else tf.identity(link)
    )


def _is_elementwise(op: Operation) -> bool:
    shapes = [shape for shape in map(_shape, op.inputs) if shape.ndims != 0]
    return bool(shapes) and all(s.is_fully_defined() and s == shapes[0] for s in shapes)


def _sums_all(op: Operation) -> bool:
    shape = op.outputs[0].shape if op.type in ("L2Loss", "Sum") else tf.TensorShape(None)
    return shape.num_elements() == 1


def _refusal(op: Operation, what: str) -> ValueError:
    return ValueError(
        f"shard=True cannot go with this optimizer, whose op {op.name} {what}: leave it out"
    )
