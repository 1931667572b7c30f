"""The arithmetic of a reduction, and the buffers it works on."""

from __future__ import annotations

import ctypes
import ctypes.util
from typing import Any, Sequence

import numpy as np

# TensorFlow adopts a py_func output that is aligned like this, and copies any other.
ALIGNMENT = 64

OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}

_libc: Any = ctypes.PyDLL(None)
if not hasattr(_libc, "fegetenv"):
    _libc = ctypes.PyDLL(ctypes.util.find_library("m"))
_FloatMode = ctypes.c_char * 64
_DEFAULT_FLOAT_MODE = _FloatMode()
_libc.fegetenv(_DEFAULT_FLOAT_MODE)


class exact_arithmetic:
    """Makes this thread compute as any other would, and without warnings about NaN.

    TensorFlow's threads flush subnormal numbers to zero and ours do not. Which kind of thread
    runs a reduction differs from worker to worker, yet all must get the same bits.
    """

    def __init__(self) -> None:
        self._mode = _FloatMode()

    def __enter__(self) -> None:
        _libc.fegetenv(self._mode)
        _libc.fesetenv(_DEFAULT_FLOAT_MODE)
        self._quiet = np.errstate(all="ignore")
        self._quiet.__enter__()

    def __exit__(self, *_: object) -> None:
        self._quiet.__exit__(None, None, None)
        _libc.fesetenv(self._mode)


def is_half(dtype: np.dtype) -> bool:
    """float16, or bfloat16, whose NumPy kind differs between TensorFlow versions."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def aligned_bytes(count: int) -> np.ndarray:
    raw = np.empty(count + ALIGNMENT, np.uint8)
    skip = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[skip : skip + count]


def round_up(count: int) -> int:
    return count + -count % ALIGNMENT


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def as_rows(array: np.ndarray) -> np.ndarray:
    """A table of its bytes, with a row for each of its own."""
    row_bytes = array.itemsize * int(np.prod(array.shape[1:]))
    return as_bytes(array).reshape(len(array), row_bytes)


def even_bounds(count: int, part: int, parts: int) -> tuple[int, int]:
    """Where one of `parts` nearly equal runs begins and ends. None is shorter than the first."""
    return count * part // parts, count * (part + 1) // parts


def split_evenly(count: int, parts: int) -> list[slice]:
    return [slice(*even_bounds(count, part, parts)) for part in range(parts)]


def combine(parts: Sequence[np.ndarray], op: str, divisor: int, out: np.ndarray) -> None:
    """Reduces flat arrays in order, then divides. `out` may be one of the first two."""
    if is_half(out.dtype):
        # A sum can overflow 16 bits where the mean does not.
        wide = [part.astype(np.float32) for part in parts]
        combine(wide, op, divisor, wide[0])
        out[:] = wide[0].astype(out.dtype)
        return
    if len(parts) == 1:
        out[:] = parts[0]
    else:
        ufunc = OPS[op]
        ufunc(parts[0], parts[1], out)
        for part in parts[2:]:
            ufunc(out, part, out)
    if divisor > 1:
        real = out.view(out.real.dtype) if out.dtype.kind == "c" else out
        if divisor & (divisor - 1):
            np.divide(real, divisor, real)
        else:
            np.multiply(real, 1 / divisor, real)  # Exact, and faster.
