"""Decides, by the clock, whether a kind of step is split, and whether its update is sharded."""

from __future__ import annotations

import collections
import statistics
import time
from typing import Callable, NamedTuple

SHORTEST_SECS = 0.002  # Telling the executors takes a good part of that.
_FIRST_TRY_AFTER_SECS, _LEAST_WHOLE_RUNS = 1.0, 3
_SHORTEST_JOB_SECS, _SHARE_TO_RISK = 60.0, 0.045
_SHARE_FOR_RETRIES = 0.01
_SAMPLES, _LEAST_GAIN, _HOPELESS = 5, 1.03, 1.5
_LEAST_ELEMENTS = 1 << 18  # A smaller update takes less time than one more collective.
_SECS_PER_OP, _SECS_PER_BYTE = 4e-4, 1e-8  # To plan, load and compare.
_SEARCHING = 6  # How many times as long a comparison takes if it goes op by op.
_MOST_OPS_AT_ONCE = 10_000


class Extent(NamedTuple):
    """How large a step is."""

    ops: int
    variable_bytes: int


class Budget:
    """The time that all kinds of step together may lose by trying what turns out not to pay.

    The job may end at any moment, so it is a share of the time so far. What is gained adds to it.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.lost_secs = 0.0
        self._clock, self._began = clock, clock()

    def allows(self, secs: float) -> bool:
        elapsed = max(_SHORTEST_JOB_SECS, self._clock() - self._began)
        return self.lost_secs + secs <= _SHARE_TO_RISK * elapsed


class Policy:
    """Times one kind of step, whole and split, and says which way its next run is to go."""

    def __init__(self, budget: Budget, workers: int) -> None:
        self.is_splitting = self.is_sharding = False
        self._budget, self._workers, self._extent = budget, workers, Extent(0, 0)
        self._unsharded_gain = 0.0  # From before sharding was tried.
        self._whole: collections.deque[float] = collections.deque(maxlen=15)
        self._split: collections.deque[float] = collections.deque(maxlen=15)
        self._first: float | None = None  # That run has TensorFlow's set-up in it.
        self._spent = self._tried = 0.0
        self._try_at = _FIRST_TRY_AFTER_SECS
        self._has_set_up = False
        self._searching_secs = 0.0  # Of a comparison that has had no time to search.

    @property
    def whole_secs(self) -> float | None:
        return statistics.median(self._whole) if self._whole else None

    @property
    def gain(self) -> float | None:
        if not (self._whole and self._split):
            return None
        return statistics.median(self._whole) / statistics.median(self._split)

    @property
    def setup_secs(self) -> float:
        """What a new plan will cost. TensorFlow prepares two more graphs, and runs a trial."""
        usual, extent = self.whole_secs or 0.0, self._extent
        preparing = max(0.0, (self._first or 0.0) - usual)
        own = _SECS_PER_OP * extent.ops + _SECS_PER_BYTE * extent.variable_bytes
        return max(own + 2.5 * preparing + 3 * usual, self._searching_secs)

    def may_set_up(self) -> bool:
        """Whether there is time for a new plan or a comparison, and for a slow run after it."""
        return self._budget.allows(self.setup_secs + (self.whole_secs or 0.0))

    def may_search(self, secs_so_far: float) -> bool:
        """Whether a comparison may go on op by op. If not, the next one waits until it can."""
        secs = _SEARCHING * secs_so_far
        if self._budget.allows(secs):
            return True
        self._searching_secs, self.is_splitting = secs, self._has_set_up
        return False

    def _is_worth_a_plan(self) -> bool:
        """Whether a plan would pay, if the step goes on for as long again as it has run."""
        return self._spent * (1 - 1 / self._workers) >= self.setup_secs

    def is_worth_forcing(self, extent: Extent, is_training: bool) -> bool:
        """Whether --always-split should plan now.

        A large step that trains nothing may run only a few times.
        """
        self._extent = extent
        if is_training or self._has_set_up or extent.ops <= _MOST_OPS_AT_ONCE:
            return True
        return self._is_worth_a_plan()

    def note_whole(self, secs: float, extent: Callable[[], Extent]) -> None:
        """Notes a whole run.

        `extent` walks the graph, so it is called only for a step that matters.
        """
        if self._first is None:
            self._first = secs
            return
        self._whole.append(secs)
        self._spent += secs
        usual = statistics.median(self._whole)
        is_timed = self._spent >= self._try_at and len(self._whole) >= _LEAST_WHOLE_RUNS
        if not is_timed or usual < SHORTEST_SECS:
            return
        self._extent = extent()
        may_try_again = self._has_set_up and self._budget.allows(2 * usual)
        if may_try_again or (self._is_worth_a_plan() and self.may_set_up()):
            self.is_splitting, self._tried = True, 0.0
            self._split.clear()

    def note_unsplit(self, secs: float) -> None:
        """A run that was meant to be split has been whole."""
        self._budget.lost_secs += max(0.0, secs - (self.whole_secs or secs))

    def note_split(self, secs: float, has_set_up: bool, shardable_elements: int = 0) -> None:
        self._tried += secs
        self._budget.lost_secs += secs - (self.whole_secs or secs)
        if has_set_up:
            self._has_set_up = True
            return
        self._split.append(secs)
        gain, usual = self.gain, self.whole_secs
        if gain is None or usual is None:
            return
        is_hopeless = len(self._split) >= 2 and min(self._split) > _HOPELESS * usual
        is_hopeless |= secs > usual and not self._budget.allows(secs - usual)
        if not is_hopeless and len(self._split) < _SAMPLES:
            return
        is_untried = shardable_elements >= _LEAST_ELEMENTS and not self._unsharded_gain
        if self.is_sharding and gain < _LEAST_GAIN * self._unsharded_gain:
            self.is_sharding = False
            self._split.clear()
        elif is_untried and not is_hopeless and self.may_set_up():
            self.is_sharding, self._unsharded_gain = True, gain
            self._split.clear()
        elif is_hopeless or gain < _LEAST_GAIN:
            self.is_splitting = False
            self._try_at = self._spent + min(self._tried, sum(self._split) + 1) / _SHARE_FOR_RETRIES
