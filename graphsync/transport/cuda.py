"""The few calls of the CUDA driver that the NCCL transport needs, loaded at run time."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Iterator

import numpy as np

# The arguments of each function. All return a status. The tests compare these with cuda.h.
DECLARATIONS: dict[str, list[Any]] = {
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuCtxGetStreamPriorityRange": [POINTER(c_int), POINTER(c_int)],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxSynchronize": [],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetUuid": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuInit": [c_uint],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuStreamCreateWithPriority": [POINTER(c_void_p), c_uint, c_int],
    "cuStreamGetCtx": [c_void_p, POINTER(c_void_p)],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
}
CONSTANTS = {"CU_STREAM_NON_BLOCKING": 1, "CU_EVENT_BLOCKING_SYNC": 1, "CU_EVENT_DISABLE_TIMING": 2}


class GpuError(RuntimeError):
    """A call of CUDA or NCCL has failed."""


def declare(library: ctypes.CDLL, declarations: dict[str, list[Any]]) -> Any:
    for name, arguments in declarations.items():
        getattr(library, name).argtypes = arguments
    return library


@functools.lru_cache(maxsize=None)
def _driver() -> Any:
    return declare(ctypes.CDLL("libcuda.so.1"), DECLARATIONS)


def call(name: str, *arguments: Any) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise GpuError(f"{name} failed: {(text.value or b'').decode()} ({status})")


def get(kind: Any, name: str, *arguments: Any) -> Any:
    """Calls a function of the driver whose first argument receives its result, and returns that."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value


def largest_card_bytes() -> int:
    """The memory of the largest card that the process sees. It opens no context."""
    call("cuInit", 0)
    cards = [get(c_int, "cuDeviceGet", number) for number in range(get(c_int, "cuDeviceGetCount"))]
    return max(get(c_size_t, "cuDeviceTotalMem_v2", card) for card in cards)


class Gpu:
    """A GPU's context, and the stream on which graphsync works there."""

    def __init__(self, context: int) -> None:
        self.context = context
        with self.current():
            device = get(c_int, "cuCtxGetDevice")
            uuid, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(128)
            call("cuDeviceGetUuid", uuid, device)
            call("cuDeviceGetName", name, len(name), device)
            # Numbers would not tell GPUs apart: under Slurm or Ray each task's is number 0.
            self.uuid, self.name = uuid.raw.hex(), name.value.decode()
            least, greatest = c_int(), c_int()
            call("cuCtxGetStreamPriorityRange", byref(least), byref(greatest))
            flags = CONSTANTS["CU_STREAM_NON_BLOCKING"]
            self.stream: int = get(c_void_p, "cuStreamCreateWithPriority", flags, greatest)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current in this thread, as all other methods need it to be."""
        call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            get(c_void_p, "cuCtxPopCurrent_v2")

    def free_bytes(self) -> int:
        return get(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))

    def owns(self, stream: int) -> bool:
        owner = c_void_p()
        return not _driver().cuStreamGetCtx(stream, byref(owner)) and owner.value == self.context

    def wait_for(self, event: Event | None) -> None:
        """Holds back the later work of our stream, and not this thread."""
        if event is not None:
            call("cuStreamWaitEvent", self.stream, event.handle, 0)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            call("cuMemcpyDtoDAsync_v2", target, source, nbytes, self.stream)

    def download(self, target: np.ndarray, source: int) -> None:
        if target.nbytes:
            call("cuMemcpyDtoHAsync_v2", target.ctypes.data, source, target.nbytes, self.stream)
            call("cuStreamSynchronize", self.stream)

    def upload(self, target: int, source: np.ndarray) -> None:
        if source.nbytes:
            call("cuMemcpyHtoDAsync_v2", target, source.ctypes.data, source.nbytes, self.stream)
            call("cuStreamSynchronize", self.stream)


_gpus: dict[int, Gpu] = {}


def _gpu_of(context: int) -> Gpu:
    """The `Gpu` of a CUDA context. Two threads that ask at once get the same object."""
    return _gpus.get(context) or _gpus.setdefault(context, Gpu(context))


def current_gpu() -> Gpu:
    return _gpu_of(get(c_void_p, "cuCtxGetCurrent"))


def open_gpus() -> list[Gpu]:
    """Every visible GPU. For programs in which no TensorFlow opens them."""
    call("cuInit", 0)
    devices = [get(c_int, "cuDeviceGet", n) for n in range(get(c_int, "cuDeviceGetCount"))]
    return [_gpu_of(get(c_void_p, "cuDevicePrimaryCtxRetain", device)) for device in devices]


class Event:
    """Marks the work that a stream has been given so far. Its context must be current."""

    handle = None

    def __init__(self, stream: int) -> None:
        self._destroy = _driver().cuEventDestroy_v2
        flags = CONSTANTS["CU_EVENT_BLOCKING_SYNC"] | CONSTANTS["CU_EVENT_DISABLE_TIMING"]
        self.handle = get(c_void_p, "cuEventCreate", flags)
        call("cuEventRecord", self.handle, stream)

    def synchronize(self) -> None:
        """Sleeps until that work is done."""
        call("cuEventSynchronize", self.handle)

    def __del__(self) -> None:
        if self.handle is not None:
            self._destroy(self.handle)
