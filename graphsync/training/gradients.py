"""What is done alike to dense and sparse gradients."""

from __future__ import annotations

from typing import Sequence, TypeVar, Union, cast

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import IndexedSlices, Tensor, Variable, tf
from graphsync.runtime.group import Group

# None is the gradient of a variable that the loss does not depend on.
Gradient = Union[Tensor, IndexedSlices, None]
SameKind = TypeVar("SameKind", bound=Gradient)


def values_of(gradient: Gradient) -> Tensor:
    first = compat.components(gradient)[0]
    return first.values if isinstance(first, IndexedSlices) else tf.convert_to_tensor(first)


def scaled(gradient: SameKind, divisor: float) -> SameKind:
    """The gradient, divided by the divisor."""
    if gradient is None or divisor == 1:
        return gradient
    if isinstance(gradient, IndexedSlices):
        values = gradient.values / divisor
        return cast(SameKind, IndexedSlices(values, gradient.indices, gradient.dense_shape))
    return cast(SameKind, gradient / divisor)


def stamp(gradient: Gradient, reduction: provenance.Reduction) -> Gradient:
    """A copy of the gradient that is marked as reduced. The original may be the user's own."""
    if gradient is None:
        return None
    if isinstance(gradient, IndexedSlices):
        parts = [gradient.values, gradient.indices, gradient.dense_shape]
        copies = [tf.identity(part) for part in parts if part is not None]
        provenance.mark(copies, reduction)
        return IndexedSlices(*copies)
    copy = tf.identity(gradient)
    provenance.mark([copy], reduction)
    return copy


def provenances(
    gradients: Sequence[Gradient], group: Group | None = None, owners: Sequence[Variable] = ()
) -> dict[int, provenance.Provenance]:
    """The provenance of each gradient that is not None, by its place."""
    present = {i: values_of(g) for i, g in enumerate(gradients) if g is not None}
    if not provenance.has_marks():
        return dict.fromkeys(present, provenance.Provenance(provenance.LOCAL, [], True, True))
    return dict(zip(present, provenance.of(list(present.values()), group, owners)))


def reductions_of(gradients: Sequence[Gradient]) -> list[provenance.Reduction]:
    found = provenances(gradients).values()
    return list(dict.fromkeys(reduction for each in found for reduction in each.reductions))


def restamped(gradients: Sequence[Gradient], group: Group) -> list[Gradient]:
    """Marks what other collectives have given as the results of one sync."""
    reduction = provenance.Reduction(group)
    reduction.ops = [op for earlier in reductions_of(gradients) for op in earlier.ops]
    return [stamp(gradient, reduction) for gradient in gradients]
