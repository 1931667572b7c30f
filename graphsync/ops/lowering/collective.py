"""What a collective has to say about itself. Each file in ops/ defines one."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

import numpy as np

from graphsync.analysis.provenance import Reduction
from graphsync.compat import Tensor, tf
from graphsync.engine.reports import ArrayLayout
from graphsync.engine.request import Context, Request, Transfer
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.util.checks import check_name

StandIn = Callable[[Group], Request]  # Makes the request of a worker that has joined.
Fill = Callable[[np.dtype], float]  # Gives the value with which such a worker takes part.


class Native(NamedTuple):
    """What the C library is to do."""

    kind: str
    op: str | None = None  # For those that do arithmetic, and so take only floats.
    divisor: int = 1


class Collective(Transfer):
    """The base of all collectives.

    A subclass sets `kind` and `operation`, and implements `Transfer`. The rest is optional.
    """

    kind: str  # What messages call it.
    context = Context()
    reduction: Reduction | None = None  # Set if its results may be applied as gradients.
    native: Native | None = None  # Set if the C library can run it.
    on_native_path = False
    results_differ = False  # Between the workers.

    def __init__(self, group: Group, name: str | None = None, kind: str | None = None) -> None:
        check_name(name)
        self.group, self.name, self.kind = group, name, kind or self.kind

    def request(self, values: Sequence[np.ndarray]) -> Request:
        request = Request(self, values)
        request.context = self.context
        return request

    def result_shape(self, index: int, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the inputs, from those `given` for their results."""
        raise NotImplementedError

    @property
    def is_differentiable(self) -> bool:
        return type(self).gradient is not Collective.gradient

    @property
    def gradient_name(self) -> str | None:
        return self.name and self.name + "/gradient"

    def has_nccl(self, tensor: Tensor) -> bool:
        return type(self).launch is not Collective.launch

    def for_gpu(self, tensors: Sequence[Tensor]) -> GpuPlan:
        return GpuPlan(self, tensors)

    def launch(
        self,
        comm: nccl.Communicator,
        buffers: Sequence[nccl.Buffer],
        sizes: Sequence[Sequence[int]],
    ) -> None:
        """Calls NCCL. `sizes` has for each buffer its column of the plan's `table`, in bytes."""
        raise NotImplementedError

    def stand_in_from(self, layout: ArrayLayout, fill: Fill | None, *args: object) -> StandIn:
        """For `stand_in`: this class with these arguments, on `fill(dtype)`, or on no rows."""
        names = [(tf.as_dtype(dtype).name, shape) for dtype, shape in layout]
        return functools.partial(_stand_in, type(self), args, names, fill)


class GpuPlan(NamedTuple):
    """What to run on the GPU, and on which tensors."""

    collective: Collective
    tensors: Sequence[Tensor]
    # The rows of each result, unless the results have the shapes of the tensors.
    rows: Tensor | Sequence[Tensor] | None = None
    # Numbers of rows that `launch` needs, with a column for each tensor.
    table: Tensor | None = None
    on_host: Sequence[Tensor] = ()  # Further values, for when it has to go through the host.


def _stand_in(
    cls: Callable[..., Collective],
    args: Sequence[object],
    layout: ArrayLayout,
    fill: Fill | None,
    group: Group,
) -> Request:
    values = []
    for name, shape in layout:
        dtype = np.dtype(tf.as_dtype(name).as_numpy_dtype)
        values.append(np.full(shape, fill(dtype), dtype) if fill else np.empty((0, *shape), dtype))
    return cls(group, *args).request(values)
