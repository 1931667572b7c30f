"""Finds the number of parts, and the segments, with which a step fits and takes the least time."""

from __future__ import annotations

import bisect
import math
from typing import Callable, NamedTuple, Sequence

from graphsync.partition.memory import segments, stages
from graphsync.partition.memory.footprint import Amounts, Footprint
from graphsync.partition.memory.segments import Room, Segment, Usage
from graphsync.partition.memory.tasks import Task, TaskGraph

_FINEST_CUT = 16  # A segment allocates at least this fraction of the room.
_WORTH_MORE_SEGMENTS = 0.95  # Each takes TensorFlow some time to prepare.
CLOSE_TO_IDEAL = 1.1
_RETRIES = 3


class Fit(NamedTuple):
    """One way to run a step."""

    graph: TaskGraph
    segments: Sequence[Segment]
    workers: int
    parts: int
    usage: Usage

    @property
    def passes(self) -> int:
        return len({segment.stage for segment in self.segments if segment.is_per_part})

    def repeated_share(self, amounts: Amounts) -> float:
        """The time of the tasks that are run again, as a share of that of all tasks."""
        footprint = Footprint(amounts, self.workers, 1)
        runs = [task for segment in self.segments for task in segment.tasks]
        runs = [task for task in runs if not (task.is_free or task.is_alias)]
        once, every = (sum(footprint.secs(task, False) for task in ts) for ts in (set(runs), runs))
        return max(0.0, every / once - 1) if once else 0.0


def as_tensorflow_runs_it(graph: TaskGraph) -> list[Task]:
    """The order of a run in one piece, in which each op begins as soon as it can."""
    depths: dict[Task, int] = {}
    for task in graph.tasks:
        depth = max([depths[source] for source in task.sources], default=0)
        depths[task] = depth if task.is_free or task.is_alias else depth + 1
    return sorted(graph.tasks, key=depths.__getitem__)


def most_parts(amounts: Amounts, workers: int) -> int:
    """The most parts that each worker can have, or 0 if there are too few rows for the workers."""
    if not amounts.graph.has_parts:
        return 1
    spare_rows = amounts.graph.plan.least_rows(workers) - workers
    return (amounts.rows - spare_rows) // workers


def _counts_of_parts(amounts: Amounts, workers: int) -> list[int]:
    """The numbers of parts worth trying, in rising order: each makes the largest part smaller."""
    most, own_rows = most_parts(amounts, workers), -(-amounts.rows // workers)
    if most <= 1:
        return [1] if most == 1 else []
    few = range(1, math.ceil(own_rows**0.5) + 1)
    counts = {-(-own_rows // rows) for rows in [*few, *(-(-own_rows // n) for n in few)]}
    return sorted(count for count in counts if count <= most)


def _fewest(counts: Sequence[int], attempt: Callable[[int], Fit | None]) -> Fit | None:
    """The attempt with the fewest parts that fits, by bisection: more parts need less memory."""
    found: dict[int, Fit | None] = {}

    class Fits:
        def __getitem__(self, place: int) -> bool:
            found[place] = attempt(counts[place])
            return found[place] is not None

    if not counts or not Fits()[len(counts) - 1]:
        return None
    return found.get(bisect.bisect_left(Fits(), True, 0, len(counts) - 1))


def with_fewest_parts(fit: Fit, amounts: Amounts, room: Room) -> Fit | None:
    """The same segments in the fewest parts that fit, for other sizes or another room."""

    def attempt(parts: int) -> Fit | None:
        usage = segments.usage_of(fit.segments, Footprint(amounts, fit.workers, parts))
        return fit._replace(parts=parts, usage=usage) if usage.is_within(room) else None

    return _fewest(_counts_of_parts(amounts, fit.workers), attempt)


class Search:
    """Searches the ways of fitting one task graph, with inputs of certain sizes."""

    def __init__(self, amounts: Amounts, workers: int) -> None:
        self._amounts, self._workers = amounts, workers
        self._stages = stages.stages_of(amounts.graph)
        self.counts = _counts_of_parts(amounts, workers)
        self.passes = len(self._stages) // 2
        in_one_piece = Footprint(amounts, workers, 1)
        self.ideal_secs = sum(in_one_piece.secs(task, False) for task in amounts.graph.tasks)

    def attempt(self, parts: int, segment_bytes: float, room: Room) -> Fit | None:
        """A fit with so many parts, and segments of about that size, if there is one.

        The choice of what to keep goes by a rough estimate, so the result is checked.
        """
        footprint = Footprint(self._amounts, self._workers, parts)
        homes, aim = segments.cut(self._stages, footprint, segment_bytes), room
        for _ in range(_RETRIES):
            chosen = segments.choose(homes, footprint, aim)
            if chosen is None:
                return None
            usage = segments.usage_of(chosen, footprint)
            if usage.is_within(room):
                return Fit(self._amounts.graph, chosen, self._workers, parts, usage)
            over = [max(0.0, used - most) for used, most in zip(usage, room)]
            aim = Room(*(most - 1.1 * each for most, each in zip(aim, over)))
        return None

    def fastest(self, room: Room, cuts_passes: bool = True) -> Fit | None:
        """The fastest fit. Unless it `cuts_passes`, each stage is one segment."""
        best, fraction = self._fastest_with(math.inf, room), 1
        while cuts_passes and fraction <= _FINEST_CUT and not self._is_close_to_ideal(best):
            found = self._fastest_with(room.device / fraction, room)
            if found is not None:
                if best is not None and found.usage.secs > _WORTH_MORE_SEGMENTS * best.usage.secs:
                    break
                best = found
            fraction *= 2
        return best

    def _is_close_to_ideal(self, fit: Fit | None) -> bool:
        return fit is not None and fit.usage.secs < CLOSE_TO_IDEAL * self.ideal_secs

    def _fastest_with(self, segment_bytes: float, room: Room) -> Fit | None:
        """The fastest fit with such segments. More parts may leave room to repeat less."""
        best = _fewest(self.counts, lambda parts: self.attempt(parts, segment_bytes, room))
        parts = 0 if best is None else best.parts
        while best is not None and not self._is_close_to_ideal(best) and parts < self.counts[-1]:
            parts = next((n for n in self.counts if n >= 2 * parts), self.counts[-1])
            found = self.attempt(parts, segment_bytes, room)
            if found is None or found.usage.secs > _WORTH_MORE_SEGMENTS * best.usage.secs:
                break
            best = found
        return best

    def smallest(self, enough: Room) -> Fit | None:
        """The way that needs the least of the device, to within a tenth. It begins at `enough`."""
        best, room, step = None, enough, 2.0
        while self.counts and step > 1.05:
            cuts = [math.inf, room.device / 4, room.device / _FINEST_CUT]
            attempts = (self.attempt(self.counts[-1], each, room) for each in cuts)
            found = next(filter(None, attempts), None)
            if found is not None:
                best = found
            elif best is None:
                return None
            else:
                step **= 0.5
            if best.usage.device == 0:
                break
            room = room._replace(device=best.usage.device / step)
        return best
