"""Builds an optimizer's update again, so that each worker does its share of it.

reduce-scatter the gradients ─► clip and update a share ─► all-gather the weights

The optimizer has built its ops as for one process, and those never run. A copy of an elementwise
op works on flat shares. A reduction of all elements is finished by an all-reduce, and any other
op gets its inputs all-gathered, which is slow and always right.
"""

from __future__ import annotations

from typing import Optional, Sequence, Tuple

from graphsync import compat
from graphsync.analysis import ancestry, op_types, provenance, share_rules
from graphsync.compat import Operation, Tensor, Variable, tf
from graphsync.ops import variables
from graphsync.ops.allgather import Allgather
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import lower, runs
from graphsync.ops.lowering.collective import Collective
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.identity import Op
from graphsync.ops.reducescatter import Reducescatter
from graphsync.runtime.group import Group
from graphsync.training import buckets, drift, slots
from graphsync.training.backpressure import Backpressure

_ELEMENTWISE = share_rules.ELEMENTWISE | {"ReadVariableOp"}
_KIND = "sharded_update"

# A tensor's op and port. With no port, the new value of the variable that the op updates.
_Key = Tuple[Operation, Optional[int]]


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
    for obstacle, is_present in obstacles.items():
        if is_present:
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
        self._shares: dict[_Key, Tensor] = self._shard_slots(writes)
        self._wholes: dict[_Key, Tensor] = {}
        self._copies: dict[Operation, Operation] = {}
        users = [op for op in ops if any(_key(t) in self._shares for t in op.inputs)]
        changed = ancestry.descendants([*self._gradients, *users, *writes], ops) & ops
        self._todo = sorted(changed, key=compat.serial_number)
        self._sources = {op: ancestry.sources_of(op) for op in changed}
        self._to_gather: dict[_Key, Tensor] = {}
        self._to_reduce: dict[_Key, Tensor] = {}
        self._buffers: dict[Operation, Variable] = {}
        self._order = Backpressure(group)
        self._gather: Op | None = None  # The last all-gather.
        self.reductions: list[provenance.Reduction] = []  # The reduce-scatters.

    def _is_new(self, op: Operation) -> bool:
        return compat.serial_number(op) > self._version

    def _is_shared_out(self, shape: tf.TensorShape) -> bool:
        """Whether each worker gets some of its elements. A smaller weight is updated whole."""
        return (shape.num_elements() or 0) >= self._group.size()

    def _shard_slots(self, writes: Sequence[Operation]) -> dict[_Key, Tensor]:
        """Gives each slot a share, and returns those.

        A slot is a variable that the optimizer has made in a weight's shape, and changes densely.
        """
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
                self._reduce_parts()
                self._gather_shares()
            self._order.hold_back()
            return tf.group(self._controls([ancestry.op_of(end) for end in self._ends]))

    def watch(self, train_op: Operation, counted: Sequence[provenance.Reduction]) -> None:
        if self._gather is not None:
            self._observer.add_update(train_op, self._gather, self._trained, counted)

    # The collectives, in one order on all workers.

    def _scatter(self) -> None:
        """Reduce-scatters the gradients.

        Each bucket is updated and gathered while it is in cache.
        """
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

    def _reduce_parts(self) -> None:
        """Combines what each worker has found in its share, with one all-reduce for each way."""
        parts, self._to_reduce = self._to_reduce, {}
        ways = {key: share_rules.REDUCTIONS[key[0].type] for key in parts}
        for way in sorted(set(ways.values())):
            keys = [key for key in parts if ways[key] == way]
            sent = [tf.cast(parts[k], share_rules.dtype_to_send(parts[k].dtype)) for k in keys]
            totals = self._lower(Allreduce(self._group, way, None, _KIND), sent)
            for key, total in zip(keys, totals):
                whole = _tensor(key)
                self._wholes[key] = tf.reshape(tf.cast(total, whole.dtype), whole.shape)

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

    def _lower(self, collective: Collective, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._order.next_bucket(tensors if collective.reduction else []) as on_built:
            return lower.lower(collective, tensors, on_built)

    # The ops.

    def _copy_what_is_ready(self) -> bool:
        """Copies the ops that wait for no collective. Returns whether any op is left."""
        waiting = {op for op in self._gradients if op not in self._copies}
        for op in self._todo:
            if not waiting.isdisjoint(self._sources[op]) or not self._copy(op):
                waiting.add(op)
        self._todo = [op for op in self._todo if op in waiting]
        return bool(self._todo)

    def _copy(self, op: Operation) -> bool:
        """Copies one op, unless it has to wait for a collective. Returns whether it is done."""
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
            if has_share and _reduces_all(op) and _key(op.inputs[0]) in self._shares:
                return self._reduce(op)
            wholes = [self._whole(op, tensor) for tensor in op.inputs]
            inputs = [tensor for tensor in wholes if tensor is not None]
            if len(inputs) == len(wholes):
                self._note(op, self._clone(op, inputs), self._wholes)
            return op in self._copies

    def _updates_shares(self, op: Operation) -> bool:
        own_slots = filter(_is_link, list(op.inputs)[1:])
        are_sharded = all(_key(slot) in self._shares for slot in own_slots)
        return (
            are_sharded and self._is_elementwise(op) and self._is_shared_out(_shape(op.inputs[0]))
        )

    def _stays_sharded(self, op: Operation) -> bool:
        if op.type in op_types.ASSIGNMENTS:
            return _key(op.inputs[0]) in self._shares and self._is_elementwise(op)
        return op.type in _ELEMENTWISE and self._is_elementwise(op)

    def _is_elementwise(self, op: Operation) -> bool:
        """Whether each input has the shape of the op's result or variable, or is a whole scalar."""
        result = _shape(op.inputs[0] if op.type in share_rules.DENSE_WRITES else op.outputs[0])
        if not result.is_fully_defined() or share_rules.is_single(result.as_list()):
            return False
        in_shares = share_rules.inputs_in_shares(list(map(_dims, op.inputs)), result.as_list())
        if in_shares is None:
            return False
        singles = [tensor for tensor, is_share in zip(op.inputs, in_shares) if not is_share]
        return not any(_key(tensor) in self._shares for tensor in singles)

    def _reduce(self, op: Operation) -> bool:
        """Reduces this worker's share. It is done once `_reduce_parts` has combined the results."""
        if (op, 0) in self._wholes:
            self._copies[op] = self._wholes[op, 0].op
            return True
        if (op, 0) in self._to_reduce:
            return False
        share = self._shares[_key(op.inputs[0])]
        with tf.control_dependencies(self._controls(op.control_inputs)):
            if op.type == "L2Loss":
                self._to_reduce[op, 0] = tf.nn.l2_loss(share)
            else:
                self._to_reduce[op, 0] = getattr(tf.raw_ops, op.type)(input=share, axis=0)
        return False

    def _update(self, op: Operation) -> bool:
        """Runs an optimizer's kernel on the shares. It is done once the new weight is gathered.

        The kernel changes a variable in place, so the weight's share passes through one.
        """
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
        if not share_rules.is_single(_dims(tensor)):
            return slots.own_part(self._group, whole, length)
        return whole if _shape(tensor).ndims == 0 else tf.reshape(whole, [])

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

    def _note(self, op: Operation, copy: Operation, table: dict[_Key, Tensor]) -> None:
        self._copies[op] = copy
        table.update(zip(map(_key, op.outputs), copy.outputs))


def _key(tensor: Tensor) -> _Key:
    return tensor.op, tensor.value_index


def _tensor(key: _Key) -> Tensor:
    op, port = key
    return op.inputs[0] if port is None else op.outputs[port]


def _is_link(tensor: Tensor) -> bool:
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def _is_here(op: Operation) -> bool:
    """Whether the op is in the graph that is being built. A v2 cond has waited for any other."""
    return op.graph is tf.get_default_graph()


def _shape(tensor: Tensor) -> tf.TensorShape:
    if tensor.dtype == tf.resource and ancestry.origin(tensor).type == "VarHandleOp":
        return tf.TensorShape(ancestry.origin(tensor).get_attr("shape"))
    return tensor.shape


def _dims(tensor: Tensor) -> share_rules.Dims:
    shape = _shape(tensor)
    return None if shape.ndims is None else shape.as_list()


def _read(link: Tensor, dtype: tf.DType) -> Tensor:
    is_resource = link.dtype == tf.resource
    return (
        tf.raw_ops.ReadVariableOp(resource=link, dtype=dtype) if is_resource else tf.identity(link)
    )


def _reduces_all(op: Operation) -> bool:
    return op.type in share_rules.REDUCTIONS and share_rules.is_single(_dims(op.outputs[0]))


def _refusal(op: Operation, what: str) -> ValueError:
    return ValueError(
        f"shard=True cannot go with this optimizer, whose op {op.name} {what}: leave it out"
    )
