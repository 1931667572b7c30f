"""What a collective has to say about itself. Each file in ops/ defines one."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from graphsync.engine.request import Context, Request, Transfer
from graphsync.ops.lowering.provenance import Reduction
from graphsync.runtime.group import Group
from graphsync.transport import nccl
from graphsync.util.checks import check_name
from graphsync.util.tf_compat import Tensor, tf


class Native(NamedTuple):
    """What the C library is to do."""

    kind: str
    op: str | None = None  # For those that do arithmetic, and so take only floats.
    divisor: int = 1


class Collective(Transfer):
    """A subclass sets `kind` and `operation`, and implements `Transfer`. The rest is optional."""

    kind: str  # What messages call it.
    context = Context()
    reduction: Reduction | None = None  # Set if its results may be applied as gradients.
    has_nccl = False  # Whether it implements `launch`.
    native: Native | None = None  # Set if the C library can run it.
    on_native_path = False

    def __init__(self, group: Group, name: str | None = None, kind: str | None = None) -> None:
        check_name(name)
        self.group, self.name, self.kind = group, name, kind or self.kind

    def request(self, values: Sequence[np.ndarray]) -> Request:
        request = Request(self, values)
        request.context = self.context
        return request

    def result_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        return shape

    def gradient(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        """Of the inputs, from those `given` for their results."""
        raise NotImplementedError

    @property
    def is_differentiable(self) -> bool:
        return type(self).gradient is not Collective.gradient

    @property
    def gradient_name(self) -> str | None:
        return self.name and self.name + "/gradient"

    def for_gpu(self, tensors: Sequence[Tensor]) -> tuple[Collective, Sequence[Tensor], Tensor]:
        """What to run on the GPU, and on which tensors.

        The third result is None if the results have the shapes of the tensors. Otherwise it is a
        table of the rows that each worker gives to each result.
        """
        return self, tensors, None

    def launch(self, comm: nccl.Communicator, buffers: Sequence[nccl.Buffer], sizes: Any) -> None:
        """Calls NCCL. `sizes` has for each result the bytes of those rows, or is None."""
        raise NotImplementedError
