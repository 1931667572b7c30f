"""broadcast: gives every worker the root's value, object or variables."""

from __future__ import annotations

import pickle
from typing import Any, Iterable, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Operation, Tensor, Variable, tf
from graphsync.engine import exchange
from graphsync.engine.reports import ArrayLayout
from graphsync.engine.request import Request
from graphsync.ops import variables
from graphsync.ops.allreduce import Allreduce
from graphsync.ops.lowering import lower
from graphsync.ops.lowering.collective import Collective, StandIn
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.operands import Operands
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.transport.base import NOTHING, Transport
from graphsync.util.checks import check_whole


def broadcast(
    value: Any, root: int = 0, *, name: str | None = None, group: Group | None = None
) -> Any:
    """Gives every worker the value that worker `root` has.

    All must pass the same shape and dtype. `root` is a rank of the job, in a group too. The other
    arguments are as for `allreduce`, with any dtype.

    Example:
        seed = gs.broadcast(1234 + gs.rank())
        assert seed == 1234
    """
    return lower.call(Broadcast(api.group_of(group), root, name), Operands(value, "broadcast"))


def broadcast_object(obj: Any, root: int = 0, *, group: Group | None = None) -> Any:
    """The `obj` that worker `root` passes. The others' are ignored.

    Example:
        settings = gs.broadcast_object({"rate": 0.1} if gs.is_chief() else None)
        assert settings == {"rate": 0.1}
    """
    return send_object(api.group_of(group), obj, root)


def broadcast_variables(
    var_list: Iterable[Variable] | None = None,
    root: int = 0,
    *,
    name: str | None = None,
    group: Group | None = None,
) -> Operation | None:
    """An op that gives every worker's variables the values they have on worker `root`.

    By default it covers the global variables that are not on a ps. Only the root's need be
    initialised. In eager mode it runs at once.

    Example:
        weight = tf.Variable(float(gs.rank()))
        copy = gs.broadcast_variables([weight])
        with gs.Session() as sess:
            sess.run(weight.initializer)
            sess.run(copy)
            assert sess.run(weight) == 0
    """
    group = api.group_of(group)
    if var_list is None:
        if tf.executing_eagerly():
            raise ValueError("eager mode has no global variables: pass var_list")
        var_list = [v for v in tf.global_variables() if not variables.is_on_ps(v)]
    return send_variables(group, variables.listed(var_list), root, name, by_name=True)


def send_variables(
    group: Group, chosen: Sequence[Variable], root: int, name: str | None, by_name: bool
) -> Operation | None:
    """Broadcasts variables, whose order, dtypes and shapes must agree; and `by_name`, the names."""
    state_of().shares_variables, updates = True, []
    named = chosen if by_name else [None] * len(chosen)
    context = variables.manifest(named, [variables.describe(v) for v in chosen])
    with compat.placed_on(group.device):
        # Workers with no variables must still meet those that have some, to disagree with them.
        for batch in variables.batches(chosen) or [[]]:
            collective = _BroadcastVariables(group, root, name)
            collective.context = context
            updates.append(collective.assign(batch))
        return tf.group(updates, name="broadcast_variables")


class Broadcast(exchange.Exchange, Collective):
    kind = "broadcast"

    def __init__(self, group: Group, root: int, name: str | None = None) -> None:
        super().__init__(group, name)
        self.root, self.operation = _place_of(group, root), f"{self.kind} from root {root}"

    # Through the host.

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return exchange.pack(values) if self.group.place == self.root else NOTHING

    def incoming(
        self, transport: Transport, values: Sequence[np.ndarray], received: list[np.ndarray]
    ) -> list[np.ndarray]:
        return exchange.unpack(received[self.root], values)

    # While some workers have joined.

    def stand_in(self, layout: ArrayLayout, joined: Sequence[int]) -> StandIn | None:
        if self.root in joined or type(self) is not Broadcast:
            return None
        return self.stand_in_from(layout, None, self.group.ranks[self.root])

    # On GPUs.

    def launch(
        self,
        comm: nccl.Communicator,
        buffers: Sequence[nccl.Buffer],
        sizes: Sequence[Sequence[int]],
    ) -> None:
        comm.broadcast(buffers, self.root)

    # The gradient.

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        totals = lower.differentiable(Allreduce(self.group, "sum", self.gradient_name), given)
        if self.group.place == self.root:
            return totals
        with tf.control_dependencies(totals):  # The root needs every worker to run the sum.
            return [tf.zeros_like(total, optimize=False) for total in totals]


class _BroadcastVariables(Broadcast):
    kind = "broadcast_variables"

    def assign(self, batch: Sequence[Variable]) -> Any:
        """Builds the broadcast and the assignments for these variables.

        Only the root reads its own, unless their shapes are open.
        """
        is_root = self.group.place == self.root
        dtypes = [variables.dtype_of(variable) for variable in batch]
        shapes = [tf.TensorShape(variable.shape) for variable in batch]
        self._blanks, inputs = None, []
        if is_root or not all(shape.is_fully_defined() for shape in shapes):
            inputs = [tf.convert_to_tensor(compat.components(v)[0]) for v in batch]
        else:
            self._blanks = [blank(d.as_numpy_dtype, s.as_list()) for d, s in zip(dtypes, shapes)]
        if not tf.executing_eagerly() and (is_root or not batch):
            return lower.through_python(self, inputs, [])
        return list(map(variables.assign, batch, lower.through_python(self, inputs, dtypes)))

    def request(self, values: Sequence[np.ndarray]) -> Request:
        return super().request(self._blanks or values)


def _place_of(group: Group, root: int) -> int:
    """The place in the group of the worker whose rank in the job is `root`."""
    root = check_whole("root", root, 0, group.job_group.size() - 1)
    if root not in group.ranks:
        raise ValueError(f"root is a rank of the job, and must be in {group}: got {root}")
    return group.ranks.index(root)


def blank(dtype: np.dtype | type, shape: Sequence[int]) -> np.ndarray:
    """An array of that shape for a worker that only receives. It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class _BroadcastObject(exchange.Exchange, Collective):
    kind = "broadcast_object"

    def __init__(self, group: Group, obj: object, root: int, kind: str | None) -> None:
        super().__init__(group, None, kind)
        self.operation = f"{self.kind} from root {root}"
        self._data = exchange.pickled(obj) if group.rank() == _place_of(group, root) else NOTHING

    def outgoing(self, values: Sequence[np.ndarray]) -> np.ndarray:
        return self._data


def send_object(
    group: Group, obj: Any, root: int = 0, kind: str | None = None, **options: Any
) -> Any:
    place = _place_of(group, root)
    data = lower.now(_BroadcastObject(group, obj, root, kind), **options)[place]
    return obj if group.rank() == place else pickle.loads(data.data)
