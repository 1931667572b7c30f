"""Decides, by the clock, whether a kind of step is split, and whether its update is sharded."""

from __future__ import annotations

import collections
import statistics

SHORTEST_SECS = 0.002  # Telling the executors takes a good part of that.
_FIRST_TRY_AFTER_SECS = 1.0
_SETUPS_BEFORE_A_TRY = 5  # Planning, and TensorFlow's work on the plan, cost about as much again.
_SHARE_FOR_RETRIES = 0.01
_SAMPLES, _LEAST_GAIN, _HOPELESS = 5, 1.03, 1.5
_LEAST_ELEMENTS = 1 << 18  # A smaller update takes less time than one more collective.


class Policy:
    def __init__(self) -> None:
        self.is_splitting = self.is_sharding = False
        self._unsharded_gain = 0.0  # From before sharding was tried.
        self._whole: collections.deque[float] = collections.deque(maxlen=15)
        self._split: collections.deque[float] = collections.deque(maxlen=15)
        self._first: float | None = None  # That run has TensorFlow's set-up in it.
        self._spent = self._tried = 0.0
        self._try_at: float | None = None

    @property
    def whole_secs(self) -> float | None:
        return statistics.median(self._whole) if self._whole else None

    @property
    def gain(self) -> float | None:
        if not (self._whole and self._split):
            return None
        return statistics.median(self._whole) / statistics.median(self._split)

    def note_whole(self, secs: float) -> None:
        if self._first is None:
            self._first = secs
            return
        self._whole.append(secs)
        self._spent += secs
        usual = statistics.median(self._whole)
        setup = max(_FIRST_TRY_AFTER_SECS, _SETUPS_BEFORE_A_TRY * (self._first - usual))
        is_due = self._spent >= (self._try_at or setup)
        if is_due and len(self._whole) >= 3 and usual >= SHORTEST_SECS:
            self.is_splitting, self._tried = True, 0.0
            self._split.clear()

    def note_split(self, secs: float, has_set_up: bool, shardable_elements: int = 0) -> None:
        self._tried += secs
        if has_set_up:
            return
        self._split.append(secs)
        gain, usual = self.gain, self.whole_secs
        if gain is None or usual is None:
            return
        is_hopeless = len(self._split) >= 2 and min(self._split) > _HOPELESS * usual
        if not is_hopeless and len(self._split) < _SAMPLES:
            return
        if self.is_sharding and gain < _LEAST_GAIN * self._unsharded_gain:
            self.is_sharding = False
            self._split.clear()
        elif shardable_elements >= _LEAST_ELEMENTS and not (is_hopeless or self._unsharded_gain):
            self.is_sharding, self._unsharded_gain = True, gain
            self._split.clear()
        elif is_hopeless or gain < _LEAST_GAIN:
            self.is_splitting = False
            self._try_at = self._spent + min(self._tried, sum(self._split) + 1) / _SHARE_FOR_RETRIES
