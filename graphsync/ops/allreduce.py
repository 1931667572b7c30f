"""allreduce."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import numpy as np

from graphsync.ops.lowering import gpu, lower, provenance
from graphsync.ops.lowering.collective import Collective, Native
from graphsync.ops.lowering.operands import Operands
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.transport.base import Pair, Transport
from graphsync.util import arrays, frames, fusion, tf_compat
from graphsync.util.checks import check_choice
from graphsync.util.tf_compat import Tensor, tf


def allreduce(value: Any, op: str = "mean", *, name: str | None = None) -> Any:
    """Combines the workers' values element by element. Every worker gets the same bits.

    Args:
        value: A graph tensor or variable, for which an op is built; or a NumPy array, a number
            or an eager tensor, which is reduced at once; or a list of those, sent together.
        op: "mean", "sum", "min" or "max". The first two are differentiable.
        name: Pairs an op with the other workers' op of that name, whatever the order of building.

    Example:
        steps = gs.allreduce(100 + gs.rank(), "min")
        total = gs.allreduce(tf.constant(1.0), "sum", name="total")
        with gs.Session() as sess:
            assert (steps, sess.run(total)) == (100, gs.size())
    """
    check_choice("op", op, ("mean", "sum", "min", "max"))
    operands, group = Operands(value, "allreduce"), api.current().group
    for dtype in {item.dtype for item in operands.values}:
        check_dtype(dtype, op)
    if op == "sum" and operands.are_tensors and provenance.is_reduced_gradient(operands.values):
        group.warn_once(
            "second sum",
            f"{frames.label_call('allreduce', name)} sums a gradient that has been reduced already, "
            "and so multiplies it by the number of workers. Leave that call out.",
        )
    return lower.call(Allreduce(group, op, name), operands)


def check_dtype(dtype: Any, op: str) -> None:
    if isinstance(dtype, tf.DType):
        usable = dtype.is_numpy_compatible and not dtype.is_quantized
        dtype = np.dtype(dtype.as_numpy_dtype if usable else object)
    kind = "f" if arrays.is_half(dtype) else dtype.kind
    if kind not in "iufc":
        raise TypeError(
            f"allreduce needs numbers, not {'strings or objects' if kind in 'OSU' else dtype}. "
            "Cast to a numeric type, or use allgather."
        )
    if kind in "iu" and op == "mean":
        raise TypeError(
            f'the mean of {dtype} values would be rounded. Cast to a float type, or use op="sum".'
        )
    if kind == "c" and op in ("min", "max"):
        raise TypeError(f"complex numbers have no order, so they have no {op}")


class Allreduce(Collective):
    kind, has_nccl = "allreduce", True

    def __init__(
        self, group: Group, op: str, name: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(group, name, kind)
        self.op, self.operation = op, f"allreduce {op}"
        self.native = Native("allreduce", *(("sum", group.size) if op == "mean" else (op, 1)))
        self._plan: _Plan | None = None

    # Through the host.

    def prepare(self, values: Sequence[np.ndarray]) -> Any:
        layout, plan = [(value.dtype, value.shape) for value in values], self._plan
        if plan is None or plan.layout != layout:
            plan = self._plan = _Plan(values, layout, self.group.engine.transport.fuse_bytes)
        return plan, values

    def payload(self, prepared: Any, room: int) -> list[bytes] | None:
        plan, values = prepared
        fits = plan.nbytes <= room
        return [_flat(values, members).tobytes() for members, _ in plan.parts] if fits else None

    def execute(self, transport: Transport, prepared: Any, payloads: Sequence[Any]) -> Any:
        plan, values = prepared
        op, divisor = ("sum", transport.size) if self.op == "mean" else (self.op, 1)
        # The native path lends its own buffers, and the C library can reduce them where they are.
        memory = None if self.on_native_path else plan.memory()
        results, is_inline = list(values), None not in payloads
        pairs: list[Pair] = []
        for number, (members, span) in enumerate(plan.parts):
            dtype = values[members[0]].dtype
            out = _flat(values, members) if memory is None else memory[span].view(dtype)
            if not is_inline:
                pairs.append((out if memory is None else _flat(values, members), out))
            elif out.size:
                transport.combine(
                    [np.frombuffer(p[number], out.dtype) for p in payloads], op, divisor, out
                )
            start = 0
            for index in members:
                stop = start + values[index].size
                results[index] = out[start:stop].reshape(values[index].shape)
                start = stop
        if pairs:
            transport.allreduce_many(pairs, op, divisor)
        return results

    # On GPUs.

    def for_gpu(self, tensors: Sequence[Tensor]) -> tuple[Collective, Sequence[Tensor], Tensor]:
        if self.op != "mean" or gpu.has_mean(self.group):
            return self, tensors, None
        total = Allreduce(self.group, "sum", self.name, self.kind)
        total.operation, total.context, total.reduction = (
            self.operation,
            self.context,
            self.reduction,
        )
        with tf_compat.placed_on(gpu.device_of(self.group, tensors)):
            return total, [tensor / self.group.size for tensor in tensors], None

    def launch(self, comm: nccl.Communicator, buffers: Sequence[nccl.Buffer], sizes: Any) -> None:
        comm.allreduce(buffers, self.op)

    # The gradient.

    @property
    def is_differentiable(self) -> bool:
        return self.op in ("sum", "mean")

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        return lower.differentiable(Allreduce(self.group, self.op, self.gradient_name), given)


class _Plan:
    """What can be worked out once for arrays of given shapes and dtypes, and used at each step."""

    def __init__(self, values: Sequence[np.ndarray], layout: Any, fuse_bytes: int) -> None:
        self.layout, self.nbytes = layout, sum(value.nbytes for value in values)
        self.parts: list[tuple[list[int], slice]] = []  # Each has a span of the results' memory.
        self._memory_bytes = 0
        for members in fusion.groups([(value.dtype, value.nbytes) for value in values], fuse_bytes):
            start = self._memory_bytes
            stop = start + sum(values[index].nbytes for index in members)
            self.parts.append((members, slice(start, stop)))
            self._memory_bytes = arrays.round_up(stop)
        self._spare: np.ndarray | None = None

    def memory(self) -> np.ndarray:
        """For the results. Fresh pages cost more than the reduction, so it is reused.

        TensorFlow may keep a py_func's output, as a variable's value for one. Every view holds a
        reference to the memory's owner, so the count of those shows whether anything has.
        """
        if self._spare is None or sys.getrefcount(self._spare.base) > self._idle_count:
            self._spare = arrays.aligned_bytes(self._memory_bytes)
            self._idle_count: int = sys.getrefcount(self._spare.base)
        return self._spare


def _flat(values: Sequence[np.ndarray], members: Sequence[int]) -> np.ndarray:
    if len(members) == 1:
        flat = values[members[0]].ravel()
        return flat if flat.flags.aligned else flat.copy()
    joined = np.concatenate([arrays.as_bytes(values[index]) for index in members])
    return joined.view(values[members[0]].dtype)
