"""What is done alike to dense and sparse gradients."""

from __future__ import annotations

from typing import Any, Sequence

from graphsync import compat
from graphsync.analysis import provenance
from graphsync.compat import Tensor, Variable, tf


def values_of(gradient: Any) -> Tensor:
    first = compat.components(gradient)[0]
    return first.values if isinstance(first, tf.IndexedSlices) else tf.convert_to_tensor(first)


def scaled(gradient: Any, divisor: float) -> Any:
    if gradient is None or divisor == 1:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return gradient / divisor


def stamp(gradient: Any, reduction: provenance.Reduction) -> Any:
    """A copy that is known to be reduced. The original may be the user's own tensor."""
    if gradient is None:
        return None
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    parts = [gradient.values, gradient.indices, gradient.dense_shape] if is_sparse else [gradient]
    copies = [tf.identity(part) for part in parts if part is not None]
    provenance.mark(copies, reduction)
    return tf.IndexedSlices(*copies) if is_sparse else copies[0]


def provenances(
    gradients: Sequence[Any], group: Any = None, owners: Sequence[Variable] = ()
) -> dict[int, provenance.Provenance]:
    """The provenance of each gradient that is not None, by its place."""
    present = {i: values_of(g) for i, g in enumerate(gradients) if g is not None}
    if not provenance.has_marks():
        return dict.fromkeys(present, provenance.Provenance(provenance.LOCAL, [], True, True))
    return dict(zip(present, provenance.of(list(present.values()), group, owners)))


def reductions_of(gradients: Sequence[Any]) -> list[provenance.Reduction]:
    found = provenances(gradients).values()
    return list(dict.fromkeys(reduction for each in found for reduction in each.reductions))


def restamped(gradients: Sequence[Any], group: Any) -> list[Any]:
    """Makes one sync of what other collectives have given."""
    reduction = provenance.Reduction(group)
    reduction.ops = [op for earlier in reductions_of(gradients) for op in earlier.ops]
    return [stamp(gradient, reduction) for gradient in gradients]
