"""allreduce: combines the workers' values element by element."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any, Sequence

import numpy as np

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import Tensor, tf
from graphsync.engine.reports import ArrayLayout
from graphsync.ops.lowering import gpu, lower
from graphsync.ops.lowering.collective import Collective, GpuPlan, Native, StandIn
from graphsync.ops.lowering.graph_state import state_of
from graphsync.ops.lowering.operands import Operands
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.transport.base import Pair, Transport
from graphsync.util import arrays, frames, fusion
from graphsync.util.checks import check_choice

OPS = ("mean", "sum", "min", "max", "product")


def allreduce(
    value: Any, op: str = "mean", *, name: str | None = None, group: Group | None = None
) -> Any:
    """Combines the workers' values element by element. Every worker gets the same bits.

    Args:
        value: A graph tensor or variable, for which an op is built; or a NumPy array, a number
            or an eager tensor, which is reduced at once; or a list of those, sent together.
        op: "mean", "sum", "min", "max" or "product". All but "min" and "max" are differentiable.
        name: Pairs an op with the other workers' op of that name, whatever the order of building.
        group: The workers that take part, from `graphsync.group`. By default, all.

    Example:
        steps = gs.allreduce(100 + gs.rank(), "min")
        total = gs.allreduce(tf.constant(1.0), "sum", name="total")
        with gs.Session() as sess:
            assert (steps, sess.run(total)) == (100, gs.size())
    """
    check_choice("op", op, OPS)
    operands, group = Operands(value, "allreduce"), api.group_of(group)
    for dtype in {item.dtype for item in operands.values}:
        check_dtype(dtype, op)
    if op == "sum" and operands.are_tensors and _has_synced_gradient(operands.values, group):
        raise ValueError(
            f"{frames.label_call('allreduce', name)} sums a gradient that has been reduced "
            "already, and so would multiply it by the number of workers. Leave that call out."
        )
    return lower.call(Allreduce(group, op, name), operands)


def _has_synced_gradient(tensors: Sequence[Tensor], group: Group) -> bool:
    if not (tf.executing_eagerly() or state_of().reduced_shapes):
        return False
    return any(
        each.kind == provenance.REDUCED and each.synced for each in provenance.of(tensors, group)
    )


def check_dtype(dtype: tf.DType | np.dtype, op: str, what: str = "allreduce") -> None:
    """Raises TypeError unless the collective `what` can reduce this dtype with this op."""
    if isinstance(dtype, tf.DType):
        usable = dtype.is_numpy_compatible and not dtype.is_quantized
        dtype = np.dtype(dtype.as_numpy_dtype if usable else object)
    kind = "f" if arrays.is_half(dtype) else dtype.kind
    if kind not in "iufc":
        raise TypeError(
            f"{what} needs numbers, not {'strings or objects' if kind in 'OSU' else dtype}. "
            "Cast to a numeric type, or use allgather."
        )
    if kind in "iu" and op == "mean":
        raise TypeError(
            f'the mean of {dtype} values would be rounded. Cast to a float type, or use op="sum".'
        )
    if kind == "c" and op in ("min", "max"):
        raise TypeError(f"complex numbers have no order, so they have no {op}")


def arithmetic(group: Group, op: str) -> tuple[str, int]:
    """What combines the values, and what the result is divided by."""
    return ("sum", group.size()) if op == "mean" else (op, 1)


def nccl_reduces(op: str, dtype: tf.DType) -> bool:
    """Whether NCCL gives what the host would. Its minimum and maximum may pass over a NaN."""
    if op == "product":
        return not dtype.is_complex
    return not (op in ("min", "max") and dtype.is_floating)


def divided_for_nccl(collective: Any, tensors: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
    """The collective and the tensors to give to NCCL. An older one has no mean, and gets a sum."""
    group = collective.group
    if collective.op != "mean" or gpu.has_mean(group):
        return collective, tensors
    total = copy.copy(collective)
    total.op, total.native = "sum", collective.native._replace(divisor=1)
    total._is_divided_before = True
    with compat.placed_on(gpu.device_of(group, tensors)):
        return total, [tensor / group.size() for tensor in tensors]


class Allreduce(Collective):
    kind = "allreduce"
    native: Any

    def __init__(
        self, group: Group, op: str, name: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(group, name, kind)
        self.op, self.operation = op, f"allreduce {op}"
        self.native = Native("allreduce", *arithmetic(group, op))
        self._is_divided_before, self._factor = False, 1.0
        self._plan: _Plan | None = None

    # Through the host.

    def prepare(self, values: Sequence[np.ndarray]) -> tuple[_Plan, Sequence[np.ndarray]]:
        layout, plan = [(value.dtype, value.shape) for value in values], self._plan
        if plan is None or plan.layout != layout:
            plan = self._plan = _Plan(values, layout, self.group.engine.transport.fuse_bytes)
        return plan, values

    def payload(
        self, prepared: tuple[_Plan, Sequence[np.ndarray]], room: int
    ) -> list[bytes] | None:
        plan, values = prepared
        fits = plan.nbytes <= room
        return [_flat(values, members).tobytes() for members, _ in plan.parts] if fits else None

    def execute(
        self,
        transport: Transport,
        prepared: tuple[_Plan, Sequence[np.ndarray]],
        payloads: Sequence[Any],
    ) -> list[np.ndarray]:
        plan, values = prepared
        _, op, divisor = self.native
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
        return results if self._factor == 1 else [result * self._factor for result in results]

    # While some workers have joined.

    def stand_in(self, layout: ArrayLayout, joined: Sequence[int]) -> StandIn | None:
        return self.stand_in_from(layout, functools.partial(_neutral, self.op), self.op)

    def among(self, count: int) -> Allreduce:
        fewer = copy.copy(self)
        if self.op == "mean":
            fewer.native = self.native._replace(divisor=count)
        elif self._is_divided_before:
            fewer._factor = self.group.size() / count
        return fewer

    # On GPUs.

    def has_nccl(self, tensor: Tensor) -> bool:
        return nccl_reduces(self.op, tensor.dtype)

    def for_gpu(self, tensors: Sequence[Tensor]) -> GpuPlan:
        return GpuPlan(*divided_for_nccl(self, tensors))

    def launch(
        self,
        comm: nccl.Communicator,
        buffers: Sequence[nccl.Buffer],
        sizes: Sequence[Sequence[int]],
    ) -> None:
        comm.allreduce(buffers, self.op)

    # The gradient.

    @property
    def is_differentiable(self) -> bool:
        return self.op not in ("min", "max")

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        total = Allreduce(self.group, "mean" if self.op == "mean" else "sum", self.gradient_name)
        totals = lower.differentiable(total, given)
        if self.op != "product":
            return totals
        others = products_of_the_others(self.group, inputs, self.gradient_name)
        return [total * product for total, product in zip(totals, others)]


def products_of_the_others(
    group: Group, inputs: Sequence[Tensor], name: str | None
) -> list[Tensor]:
    """The derivative of a product. Zeros are counted apart, as one cannot divide by them."""
    zeros = [tf.cast(tf.equal(value, 0), value.dtype.base_dtype) for value in inputs]
    safe = [value + zero for value, zero in zip(inputs, zeros)]
    counts = lower.lower(Allreduce(group, "sum", name), zeros)
    products = lower.lower(Allreduce(group, "product", name), safe)
    results = [
        product / mine * tf.cast(tf.equal(count, zero), zero.dtype)
        for product, mine, count, zero in zip(products, safe, counts, zeros)
    ]
    return [tf.conj(result) for result in results]


def _neutral(op: str, dtype: np.dtype) -> float:
    """The value that leaves the others' result as it is."""
    if op not in ("min", "max"):
        return 1 if op == "product" else 0
    lowest, highest = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    )
    return highest if op == "min" else lowest


class _Plan:
    """What can be worked out once for arrays of given shapes and dtypes, and used at each step."""

    def __init__(self, values: Sequence[np.ndarray], layout: ArrayLayout, fuse_bytes: int) -> None:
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
        """A buffer for the results. Fresh pages cost more than the reduction, so it is reused.

        TensorFlow may keep a py_func's output, as a variable's value for one. Every view holds a
        reference to the memory's owner, so the count of those shows whether anything has.
        """
        if self._spare is None or sys.getrefcount(self._spare.base) > self._idle_count:
            self._spare = arrays.aligned_bytes(self._memory_bytes)
            self._idle_count: int = sys.getrefcount(self._spare.base)
        return self._spare


def _flat(values: Sequence[np.ndarray], members: Sequence[int]) -> np.ndarray:
    """The values at these places, in one flat and aligned array."""
    if len(members) == 1:
        flat = values[members[0]].ravel()
        return flat if flat.flags.aligned else flat.copy()
    joined = np.concatenate([arrays.as_bytes(values[index]) for index in members])
    return joined.view(values[members[0]].dtype)
