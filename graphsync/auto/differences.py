"""Tells a difference between a split and a whole result from rounding."""

from __future__ import annotations

from typing import Sequence

import numpy as np

# Of the size of a tensor. Half precision and a GPU's TF32 keep only ten bits.
EXACT, COARSE = 1e-3, 3e-2
_NOISE = 1e-4


def _wide(value: np.ndarray | float) -> np.ndarray:
    array = np.asarray(value)
    return array if array.dtype.kind in "fc" and array.itemsize >= 4 else array.astype(np.float64)


def _is_text(value: np.ndarray) -> bool:
    return isinstance(value, bytes) or np.asarray(value).dtype.kind in "OS"


def _is_float(value: np.ndarray) -> bool:
    return np.asarray(value).dtype.kind in "fcV"


def magnitude(value: np.ndarray) -> float:
    """The root of the mean square of its finite elements."""
    array = _wide(value).ravel()
    array = array[np.isfinite(array)]
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array)) / max(1, array.size) ** 0.5


def noise_among(values: Sequence[np.ndarray]) -> float:
    """The size below which one of these gradients may be nothing but the rounding of a zero."""
    found = [magnitude(each) for each in values if _is_float(each)]
    return _NOISE * float(np.median(found)) if found else 0.0


def noise_from(terms: Sequence[np.ndarray]) -> float:
    """The rounding in a sum of products of these, in which the terms may cancel."""
    floats = [each for each in terms if _is_float(each)]
    count = max((np.size(each) for each in floats), default=0)
    scales = [magnitude(each) for each in floats]
    return _NOISE * count**0.5 * max([float(np.prod(scales)), *scales]) / 10


def difference(
    split: np.ndarray,
    whole: np.ndarray,
    precision: float,
    noise: float = 0.0,
    base: np.ndarray | float = 0,
) -> str | None:
    """How they differ, or None if it is rounding. A variable's change from `base` is judged."""
    if _is_text(whole):
        return None  # A summary holds numbers, which may be rounded differently.
    if np.shape(split) != np.shape(whole):
        return f"its shape is {np.shape(split)} when split, and {np.shape(whole)} when whole"
    if np.array_equal(split, whole):
        return None
    if not _is_float(whole):
        return f"in {np.count_nonzero(np.asarray(split) != whole)} of {np.size(whole)} elements"
    if np.asarray(whole).itemsize == 2:
        precision = COARSE
    epsilon = 1e-2 if np.asarray(whole).itemsize == 2 else 1e-6
    split, whole = _wide(split), _wide(whole)
    if not np.array_equal(np.isfinite(split), np.isfinite(whole)):
        return "in which elements are finite"
    with np.errstate(invalid="ignore"):
        error = magnitude(split - whole)
        scale = magnitude(whole - _wide(base) if np.shape(base) == whole.shape else whole)
    if error <= precision * scale + noise + epsilon * magnitude(whole):
        return None
    return f"by {error:.3g}, in values of about {magnitude(whole):.3g}"
