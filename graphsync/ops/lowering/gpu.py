"""Builds a collective whose tensors stay on the GPU.

hold (GPU) ─► agree, launch and wait (CPU) ─► release (GPU)

Only a handle passes between the devices.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from graphsync.engine import reports
from graphsync.engine.gpu import GpuRequest
from graphsync.engine.request import Request
from graphsync.ops.lowering import gpu_kernels, py_func
from graphsync.runtime import api
from graphsync.transport import libnccl
from graphsync.util import tf_compat
from graphsync.util.tf_compat import Tensor, tf

# TensorFlow keeps int32 tensors and strings on the host, whichever device their op is on.
_DTYPES = {tf.float16, tf.float32, tf.float64, tf.complex64, tf.complex128}
_DTYPES |= {tf.int8, tf.uint8, tf.int64, tf.bool}


def has_mean() -> bool:
    router = api.current().gpu_router
    return router is not None and router.version >= libnccl.MEAN_AND_BFLOAT16_SINCE


def takes(tensor: Tensor) -> bool:
    """Whether it may be on a GPU, and NCCL can move it."""
    if api.current().gpu_router is None or tf_compat.is_eager_outside():
        return False
    dtype, spec = tensor.dtype.base_dtype, tf.DeviceSpec.from_string(tensor.device)
    return spec.device_type in (None, "GPU") and (
        dtype in _DTYPES or (dtype == tf.bfloat16 and has_mean())
    )


def divide(
    tensors: Sequence[Tensor],
    on_gpu: Callable[[list[Tensor]], Sequence[Tensor]],
    on_host: Callable[[list[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """Gives each function the tensors that are for it, and puts the results in their order."""
    taken = [takes(tensor) for tensor in tensors]
    if not any(taken):
        return list(on_host(list(tensors)))
    ours = iter(on_gpu([t for t, is_taken in zip(tensors, taken) if is_taken]))
    others = iter(
        () if all(taken) else on_host([t for t, is_taken in zip(tensors, taken) if not is_taken])
    )
    return [next(ours if is_taken else others) for is_taken in taken]


def device_of(tensors: Sequence[Tensor]) -> str:
    """The GPU that the script has named for all of them. Otherwise the Session takes its first."""
    numbers = {tf.DeviceSpec.from_string(tensor.device).device_index for tensor in tensors}
    named = numbers.pop() if len(numbers) == 1 else None
    return api.current().device + ("" if named is None else f"/device:GPU:{named}")


def collective(
    kind: str,
    name: str | None,
    operation: str,
    tensors: Sequence[Tensor],
    through_nccl: Callable[..., None],
    through_host: py_func.MakeRequest,
    annotate: Callable[[Request], Request] = lambda request: request,
    rows: Tensor | None = None,
) -> list[Tensor]:
    """`through_nccl` gets a communicator and the buffers.

    Each result has its tensor's shape. With `rows`, a table of what each worker gives to each
    result, it has their sum of rows, and `through_nccl` also gets a table of those parts' bytes.
    """
    job = api.current()
    router = job.gpu_router
    assert router is not None

    def make_request(values: Sequence[np.ndarray]) -> Request:
        buffers, enqueue = gpu_kernels.held[int(values[0])], through_nccl
        if rows is not None:
            row_bytes = [r.nbytes // max(1, len(r)) for r in buffers.results]
            sizes = (values[1] * row_bytes).T.tolist()

            def enqueue(*given: Any) -> None:
                through_nccl(*given, sizes)

        terms = [
            ("operation", operation),
            ("device", "GPU"),
            *reports.describe_arrays(buffers.results),
        ]
        return annotate(GpuRequest(router, terms, buffers, enqueue, through_host))

    device = device_of(tensors)
    with tf.name_scope(f"graphsync_gpu_{kind}"):
        with tf_compat.placed_on(job.cpu_device):
            totals = (
                tf.constant([], tf.int32)
                if rows is None
                else tf.cast(tf.reduce_sum(rows, 0), tf.int32)
            )
        with tf_compat.placed_on(device):
            handle = gpu_kernels.hold([tf.stop_gradient(tensor) for tensor in tensors], totals)
        ended = py_func.collective_op(
            kind, name, [handle, *[rows] * (rows is not None)], make_request
        )
        with tf_compat.placed_on(job.cpu_device):
            ended = tf.cast(ended.outputs[0], tf.int32)
        # The control dependencies have Grappler inline both calls.
        with tf_compat.placed_on(device), tf.control_dependencies([handle]):
            results = gpu_kernels.release(handle, ended, [t.dtype.base_dtype for t in tensors])
            with tf.control_dependencies([tf.group(results)]):
                return list(map(tf.stop_gradient, results))
