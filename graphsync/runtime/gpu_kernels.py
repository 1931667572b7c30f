"""Two kernels through which a graph hands its GPU tensors to graphsync, and takes the results.

    hold      (rows, tensors...) -> handle, room...   keeps the tensors and allocates the results
    release   (handle, ended) -> results...

They are Python callbacks, registered through TensorFlow's C API, so they need no compiler. Both
exist for CPUs too, as only the Session decides where a node runs.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import Tensor, tf
from graphsync.engine.gpu import Buffers
from graphsync.native import kernels
from graphsync.transport import cuda
from graphsync.util import arrays
from graphsync.util.checks import is_switched_off

EVENTS_SWITCH = "GRAPHSYNC_STREAM_EVENTS"

_Compute = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
_Deallocator = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)
_API: dict[str, list[Any]] = {  # The result's type, and the arguments'.
    "AllocateOutput": [
        c_void_p,
        c_void_p,
        c_int,
        c_int,
        POINTER(c_int64),
        c_int,
        c_size_t,
        c_void_p,
    ],
    "DeleteStatus": [None, c_void_p],
    "DeleteTensor": [None, c_void_p],
    "Dim": [c_int64, c_void_p, c_int],
    "GetCode": [c_int, c_void_p],
    "GetInput": [None, c_void_p, c_int, POINTER(c_void_p), c_void_p],
    "NewStatus": [c_void_p],
    "NewTensor": [c_void_p, c_int, c_void_p, c_int, c_void_p, c_size_t, _Deallocator, c_void_p],
    "NumDims": [c_int, c_void_p],
    "NumInputs": [c_int, c_void_p],
    "OpKernelContext_Failure": [None, c_void_p, c_void_p],
    "SetOutput": [None, c_void_p, c_int, c_void_p, c_void_p],
    "SetStatus": [None, c_void_p, c_int, c_char_p],
    "TensorData": [c_void_p, c_void_p],
    "TensorType": [c_int, c_void_p],
}

_api: Any = SimpleNamespace()
_handles = itertools.count()
held: dict[int, _Held] = {}  # Each for as long as TensorFlow keeps the tensor with its handle.


def hold(tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Holds the tensors, and gives a handle.

    The results get their shapes, or else so many `rows`.
    """
    return _hold_with_room(rows, *tensors)[0]


def hold_now(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    """Holds eager tensors. Returns the handle, and the results, which are yet to be written."""
    return _holder(*(tensor.dtype for tensor in tensors))(rows, *tensors)


@functools.lru_cache(maxsize=256)
def _holder(*dtypes: tf.DType) -> Any:
    """A function that holds tensors.

    An eager op cannot choose a kernel by its label, and this can.
    """
    specs = [tf.TensorSpec(None, dtype) for dtype in (tf.int32, *dtypes)]
    return tf.function(_hold_with_room, autograph=False).get_concrete_function(*specs)


def _hold_with_room(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
    dtypes = [tf.int32, *(tensor.dtype.base_dtype for tensor in tensors)]
    return _call("hold", [rows, *tensors], dtypes)


def release(handle: Tensor, ended: Tensor, dtypes: Sequence[tf.DType]) -> list[Tensor]:
    return _call("release", [handle, ended], dtypes)


def _call(name: str, inputs: Sequence[Tensor], dtypes: Sequence[tf.DType]) -> list[Tensor]:
    results = kernels.call(name, inputs, dtypes)
    compat.keep_int32_on_host(results[0].op)
    return results


@functools.lru_cache(maxsize=None)
def obstacle() -> str | None:
    """Why the kernels cannot be used. If they can, they are now registered."""
    try:
        for name, types in _API.items():
            # The quick ones keep the GIL. An allocator that has no room waits 10 s for some.
            prototype = ctypes.CFUNCTYPE if name == "AllocateOutput" else ctypes.PYFUNCTYPE
            setattr(_api, name, prototype(*types)(("TF_" + name, compat.c_api())))
        for (name, device), kernel in _KERNELS.items():
            kernels.register(name, device, kernel)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"TensorFlow's C API is not usable ({error})"
    return None


@functools.lru_cache(maxsize=None)
def _stream_finder() -> Callable[[int], int] | None:
    return None if is_switched_off(EVENTS_SWITCH) else compat.compute_stream_finder()


_uses_events: dict[cuda.Gpu, bool] = {}


def describe_gpus() -> list[str]:
    """Describes the GPUs that have been used, and how our stream waits for TensorFlow's on each."""
    return [
        f"{gpu.name}, UUID {gpu.uuid[:8]}, ordered by {'events' if fast else 'cuCtxSynchronize'}"
        for gpu, fast in _uses_events.items()
    ]


def _mark_ready(gpu: cuda.Gpu, context: int) -> cuda.Event | None:
    """An event for when the inputs have been computed, or None if it has waited for that.

    A GPU op returns once its work is queued.
    """
    find = _stream_finder()
    if gpu not in _uses_events:
        _uses_events[gpu] = find is not None and gpu.owns(find(context))
    if find is not None and _uses_events[gpu]:
        return cuda.Event(find(context))
    cuda.call("cuCtxSynchronize")
    return None


class _Tensor:
    """A reference to a tensor's memory. `np.asarray` gives a view that keeps it."""

    def __init__(self, handle: int) -> None:
        self.handle, self._delete = handle, _api.DeleteTensor
        self.dtype = tf.as_dtype(_api.TensorType(handle))
        self.shape = tuple(_api.Dim(handle, axis) for axis in range(_api.NumDims(handle)))

    def array(self) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.as_numpy_dtype)
        self.__array_interface__ = {
            "data": (_api.TensorData(self.handle), False),
            "shape": self.shape,
            "typestr": f"|V{self.dtype.size}",
            "version": 3,
        }
        return np.asarray(self).view(self.dtype.as_numpy_dtype)

    def __del__(self) -> None:
        self._delete(self.handle)


class _Held(Buffers):
    def __init__(self, inputs: Sequence[_Tensor], outputs: Sequence[_Tensor]) -> None:
        self.outputs = outputs
        self.sources = [tensor.array() for tensor in inputs]
        self.results = [tensor.array() for tensor in outputs]
        # TensorFlow would copy a less aligned one, and let go of the original at once.
        self.handle = arrays.aligned_bytes(4).view(np.int32)
        self.handle[0] = next(_handles) % (1 << 31)


@_Deallocator
def _forget(_: int, __: int, handle: int | None) -> None:
    del held[handle or 0]


class _Context:
    """An OpKernelContext, and the status of the last call on it."""

    def __init__(self, address: int) -> None:
        self.address, self.status = address, _api.NewStatus()

    def input(self, index: int) -> _Tensor:
        handle = c_void_p()
        _api.GetInput(self.address, index, byref(handle), self.status)
        return _Tensor(handle.value or 0)

    def set_output(self, index: int, tensor: _Tensor) -> None:
        _api.SetOutput(self.address, index, tensor.handle, self.status)

    def allocate_output(self, index: int, dtype: tf.DType, shape: Sequence[int]) -> _Tensor:
        nbytes, dims = dtype.size * int(np.prod(shape)), (c_int64 * len(shape))(*shape)
        handle = _api.AllocateOutput(
            self.address, index, dtype.as_datatype_enum, dims, len(shape), nbytes, self.status
        )
        if not handle or (nbytes and not _api.TensorData(handle)):
            raise MemoryError(f"no room for a result of {nbytes:,} bytes")
        tensor = _Tensor(handle)
        if not compat.ALLOCATING_SETS_THE_OUTPUT:
            self.set_output(index, tensor)
        return tensor


@contextlib.contextmanager
def _reporting(address: int) -> Iterator[_Context]:
    context = _Context(address)
    try:
        yield context
    except Exception as error:  # ctypes would print it, and carry on.
        is_memory = isinstance(error, MemoryError)
        code = tf.errors.RESOURCE_EXHAUSTED if is_memory else tf.errors.INTERNAL
        _api.SetStatus(context.status, code, f"graphsync: {error!r}".encode())
        _api.OpKernelContext_Failure(address, context.status)
    finally:
        _api.DeleteStatus(context.status)


def _hold(on_gpu: bool, _: int, address: int) -> None:
    with _reporting(address) as context:
        rows, *inputs = map(context.input, range(_api.NumInputs(address)))
        shapes = [(n, *t.shape[1:]) for n, t in zip(rows.array().tolist(), inputs)]
        outputs = [
            context.allocate_output(
                index, tensor.dtype, shapes[index - 1] if shapes else tensor.shape
            )
            for index, tensor in enumerate(inputs, 1)
        ]
        buffers = _Held(inputs, outputs)
        # Only now: kernels that are still queued may use the memory that the results have got.
        buffers.gpu = cuda.current_gpu() if on_gpu else None
        buffers.ready = None if buffers.gpu is None else _mark_ready(buffers.gpu, address)
        number, place = int(buffers.handle[0]), buffers.handle.ctypes.data
        held[number] = buffers
        int32 = tf.int32.as_datatype_enum
        context.set_output(0, _Tensor(_api.NewTensor(int32, None, 0, place, 4, _forget, number)))


def _release(on_gpu: bool, _: int, address: int) -> None:
    with _reporting(address) as context:
        buffers = held[int(context.input(0).array())]
        if buffers.gpu is not (cuda.current_gpu() if on_gpu else None):
            raise RuntimeError("the ops of one collective have been placed on different devices")
        for index, tensor in enumerate(buffers.outputs):
            context.set_output(index, tensor)


_KERNELS = {
    (name, device): _Compute(functools.partial(kernel, device == "GPU"))
    for name, kernel in [("hold", _hold), ("release", _release)]
    for device in ("CPU", "GPU")
}
