"""Builds a collective whose tensors stay on the GPU.

hold (GPU) ─► agree, launch and wait (CPU) ─► release (GPU)

Only a handle passes between the devices.
"""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine.gpu import GpuRequest
from graphsync.engine.request import Request
from graphsync.ops.lowering import py_func
from graphsync.ops.lowering.collective import Collective
from graphsync.ops.lowering.identity import Op
from graphsync.runtime import gpu_kernels
from graphsync.runtime.group import Group
from graphsync.transport import libnccl

# TensorFlow keeps int32 tensors and strings on the host, whichever device their op is on.
_DTYPES = {tf.float16, tf.float32, tf.float64, tf.complex64, tf.complex128}
_DTYPES |= {tf.int8, tf.uint8, tf.int64, tf.bool}


def has_mean(group: Group) -> bool:
    router = group.connection.gpu_router
    return router is not None and router.version >= libnccl.MEAN_AND_BFLOAT16_SINCE


def has_send(group: Group) -> bool:
    return (
        group.connection.gpu_router is not None
        and group.connection.gpu_router.version >= libnccl.SEND_SINCE
    )


def takes(group: Group, tensor: Tensor) -> bool:
    """Whether the tensor may be on a GPU, and NCCL can move it."""
    if group.connection.gpu_router is None:
        return False
    # An eager constant lies on the host, and its partner on another worker may not.
    device = compat.eager_device() if tf.executing_eagerly() else tensor.device
    dtype, spec = tensor.dtype.base_dtype, tf.DeviceSpec.from_string(device)
    is_movable = dtype in _DTYPES or (dtype == tf.bfloat16 and has_mean(group))
    return is_movable and spec.device_type in (None, "GPU")


def device_of(group: Group, tensors: Sequence[Tensor]) -> str:
    """The GPU that the script has named for all of them. Otherwise the Session takes its first."""
    numbers = {tf.DeviceSpec.from_string(tensor.device).device_index for tensor in tensors}
    named = numbers.pop() if len(numbers) == 1 else None
    return group.device + ("" if named is None else f"/device:GPU:{named}")


def build(
    collective: Collective,
    given: Sequence[Tensor],
    run_now: Callable[[Collective, Request], object],
) -> list[Tensor]:
    """Builds a collective for NCCL.

    In eager code it has `run_now` make the request, and returns when that has ended.
    """
    group, router = collective.group, collective.group.connection.gpu_router
    assert router is not None
    collective, tensors, rows, table, on_host = collective.for_gpu(given)

    def make_request(values: Sequence[np.ndarray]) -> Request:
        buffers = gpu_kernels.held[int(values[0])]
        sizes: list[list[int]] = []
        if table is not None:
            row_bytes = [s.itemsize * int(np.prod(s.shape[1:])) for s in buffers.sources]
            sizes = (values[-1].astype(np.int64) * row_bytes).T.tolist()
        launch = functools.partial(collective.launch, sizes=sizes)
        host_values = [value.copy() for value in values[1 : 1 + len(on_host)]]
        request = GpuRequest(collective, router, buffers, launch, host_values)
        request.context = collective.context.plus("device", "GPU")
        return request

    tables = [] if table is None else [table]
    if tf.executing_eagerly():
        with compat.placed_on(group.cpu_device):
            totals = tf.cast([] if rows is None else rows, tf.int32)
        handle, *results = gpu_kernels.hold_now(tensors, totals)
        values = [handle, *on_host, *tables]
        run_now(collective, make_request([np.asarray(value.numpy()) for value in values]))
        return results
    device, op = device_of(group, given), Op(collective, given)
    with tf.name_scope(f"graphsync_gpu_{collective.kind}"):
        with compat.placed_on(group.cpu_device):
            totals = tf.cast([] if rows is None else rows, tf.int32)
        with compat.placed_on(device):
            handle = gpu_kernels.hold([tf.stop_gradient(tensor) for tensor in tensors], totals)
        inputs = [handle, *on_host, *tables]
        (ended,) = py_func.build(op, inputs, [], make_request)
        with compat.placed_on(group.cpu_device):
            ended = tf.cast(ended, tf.int32)
        with compat.placed_on(device):
            return gpu_kernels.release(handle, ended, [t.dtype.base_dtype for t in tensors])
