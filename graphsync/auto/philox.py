"""Finds the place of some random numbers in the stream of a seeded op.

TensorFlow's generator, Philox (Salmon et al., 2011), makes four numbers from a key and a counter.
A kernel that draws n numbers takes them from consecutive counters, and then moves on by 256 n. A
place is the number of those drawn before.
"""

from __future__ import annotations

from typing import Iterable

import numpy as np

_COUNTERS_PER_NUMBER, NUMBERS_PER_COUNTER = 256, 4
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WORD, _BITS = np.uint64(0xFFFFFFFF), np.uint64(32)
MOST_TRIED, MOST_TRIED_AT_ANY_COST = 1 << 20, 1 << 24
_MOST_AT_ONCE = 1 << 18


def state(seed: int, seed2: int, place: int, skipped: int) -> np.ndarray:
    """The generator's state in the draw at that place, once that has made `skipped` numbers."""
    counter = place * _COUNTERS_PER_NUMBER + skipped // NUMBERS_PER_COUNTER
    return np.array([counter, seed2, seed], np.int64)


def _uniform(seed: int, seed2: int, places: np.ndarray) -> np.ndarray:
    """The first four numbers of a uniform draw at each place, as four rows."""
    counters = places.astype(np.uint64) * np.uint64(_COUNTERS_PER_NUMBER)
    key, high = (np.array([each], np.int64).view(np.uint64) for each in (seed, seed2))
    words = [counters & _WORD, counters >> _BITS, high & _WORD, high >> _BITS]
    keys = [key & _WORD, key >> _BITS]
    for _ in range(10):
        first, second = (word * np.uint64(by) for word, by in zip(words[::2], _MULTIPLIERS))
        words = [
            (second >> _BITS) ^ words[1] ^ keys[0],
            second & _WORD,
            (first >> _BITS) ^ words[3] ^ keys[1],
            first & _WORD,
        ]
        keys = [(each + np.uint64(step)) & _WORD for each, step in zip(keys, _KEY_STEPS)]
    return (np.stack(words) & np.uint64(0x7FFFFF)) / 2.0**23


def _normal(uniform: np.ndarray) -> np.ndarray:
    """Normal numbers from uniform ones, by the transform of Box and Muller."""
    radius = np.sqrt(-2 * np.log(np.maximum(uniform[::2], 1e-7)))
    angle = 2 * np.pi * uniform[1::2]
    return np.stack([radius * np.sin(angle), radius * np.cos(angle)], 1).reshape(4, -1)


def locate(
    seed: int,
    seed2: int,
    is_normal: bool,
    drawn: np.ndarray,
    start: int,
    strides: Iterable[int],
    most: int,
) -> int | None:
    """The place of a draw, if it is `start` plus at `most` so many times one of the strides."""
    wanted = drawn.ravel()[:NUMBERS_PER_COUNTER, None]
    first, end = 0, 1 << 8
    while end <= most:
        for stride in strides:
            places = start + stride * np.arange(first, end, dtype=np.int64)
            numbers = _uniform(seed, seed2, places)
            errors = np.abs((_normal(numbers) if is_normal else numbers) - wanted).max(0)
            if errors.min() < 2e-5:
                return int(places[errors.argmin()])
        first, end = end, end + min(3 * end, _MOST_AT_ONCE)
    return None
