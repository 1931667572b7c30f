"""Loads NCCL at run time: the system's, or else that of NVIDIA's pip package."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from graphsync.transport.cuda import GpuError, declare

INSTALL = "Install NCCL 2.4 or later: pip install nvidia-nccl-cu12, or the package for your CUDA."


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    """NCCL 2.14's `ncclConfig_t`.

    Later ones go by its version, and take defaults for their new fields.
    """

    _fields_ = [("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)]


# The tests compare these three tables with nccl.h.
DECLARATIONS: dict[str, list[Any]] = {
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
    "ncclCommDestroy": [c_void_p],
    "ncclCommGetAsyncError": [c_void_p, POINTER(c_int)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, UniqueId, c_int],
    "ncclCommInitRankConfig": [POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)],
    "ncclGetErrorString": [c_int],
    "ncclGetUniqueId": [POINTER(UniqueId)],
    "ncclGetVersion": [POINTER(c_int)],
    "ncclGroupEnd": [],
    "ncclGroupStart": [],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_void_p, c_void_p],
    "ncclReduceScatter": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
}
# For each of NumPy's names: NCCL's number for the type, and its size.
TYPES = {
    "int8": (0, 1),
    "uint8": (1, 1),
    "int32": (2, 4),
    "uint32": (3, 4),
    "int64": (4, 8),
    "uint64": (5, 8),
    "float16": (6, 2),
    "float32": (7, 4),
    "float64": (8, 8),
    "bfloat16": (9, 2),
}
OPS = {"sum": 0, "product": 1, "max": 2, "min": 3, "mean": 4}
IN_PROGRESS = 7
SEND_SINCE, MEAN_AND_BFLOAT16_SINCE, NONBLOCKING_SINCE = (2, 7), (2, 10), (2, 14)
_NEWER = ("ncclSend", "ncclRecv", "ncclCommInitRankConfig")


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    """NCCL's shared library. Loading it does not start CUDA."""
    in_packages = [os.path.join(path, "nvidia/nccl/lib/libnccl.so.2") for path in sys.path]
    for path in ["libnccl.so.2", *filter(os.path.exists, in_packages)]:
        try:
            library = ctypes.CDLL(path)
            absent = [name for name in _NEWER if not hasattr(library, name)]
            declare(library, {name: a for name, a in DECLARATIONS.items() if name not in absent})
        except (OSError, AttributeError) as error:  # Releases before 2.4 cannot abort.
            problem = error
        else:
            library.ncclGetErrorString.restype = c_char_p
            return library
    raise GpuError(f"NCCL does not load ({problem}). {INSTALL}") from problem


def call(name: str, *arguments: Any) -> None:
    check(name, getattr(_library(), name)(*arguments))


def check(what: str, status: int) -> None:
    if status not in (0, IN_PROGRESS):
        text = _library().ncclGetErrorString(status).decode()
        raise GpuError(f"{what} failed: {text}. Set NCCL_DEBUG=WARN to have NCCL say more.")


def version() -> tuple[int, int, int]:
    code = c_int()
    call("ncclGetVersion", ctypes.byref(code))
    major, rest = divmod(code.value, 10000 if code.value >= 20900 else 1000)
    return major, rest // 100, rest % 100


def start_communicator(comm: c_void_p, size: int, unique_id: bytes, rank: int) -> None:
    """Where NCCL can, no call on it blocks, so that it can be aborted at any time."""
    arguments = ctypes.byref(comm), size, UniqueId.from_buffer_copy(unique_id), rank
    if version() >= NONBLOCKING_SINCE:
        call(
            "ncclCommInitRankConfig",
            *arguments,
            Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21400, 0),
        )
    else:
        call("ncclCommInitRank", *arguments)


def is_busy(comm: c_void_p, what: str) -> bool:
    """Whether the last call is still under way. Raises if it has failed, or a transfer has."""
    status = c_int()
    call("ncclCommGetAsyncError", comm, ctypes.byref(status))
    check(what, status.value)
    return status.value == IN_PROGRESS


def unique_id() -> bytes:
    """One worker makes it, and every worker makes its communicator from it."""
    result = UniqueId()
    call("ncclGetUniqueId", ctypes.byref(result))
    return bytes(result)
