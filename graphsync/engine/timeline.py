"""Records each worker's collectives, and writes one trace of the whole job for Perfetto."""

from __future__ import annotations

import collections
import json
import os
import time
from typing import Any, Sequence, Tuple

from graphsync.cluster.options import TIMELINE_VARIABLE
from graphsync.engine.request import Request
from graphsync.native.path import NativePath
from graphsync.util.base_errors import SetupError
from graphsync.util.log import logger

_NOTABLE_SHARE = 0.05  # Of the job's time.
_MOST_EVENTS = 200_000  # The latest are kept, by the engine and by the native path.

# A label, and when the collective was asked for, when all had arrived, and when it ended.
Event = Tuple[str, float, float, float]


def wanted_path() -> str | None:
    given = os.environ.get(TIMELINE_VARIABLE, "").strip()
    return checked_path(given, TIMELINE_VARIABLE) if given else None


def checked_path(given: str, what: str) -> str:
    """The absolute path, checked now so that a typo does not cost the whole run's trace."""
    path = os.path.abspath(os.path.expanduser(given))
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "a").close()
    except OSError as error:
        raise SetupError(f"{what} must name a file that can be written: {error}") from None
    return path


class Recorder:
    """Keeps one worker's events. All are made on leaving a barrier, which sets the clocks alike."""

    def __init__(self, native_path: NativePath | None) -> None:
        self._native_path = native_path
        if native_path is not None:
            native_path.record(_MOST_EVENTS)
        self._origin = time.monotonic()
        self._events: collections.deque[Event] = collections.deque(maxlen=_MOST_EVENTS)

    def record(self, request: Request, began: float) -> None:
        origin = self._origin
        self._events.append(
            (request.label, request.asked - origin, began - origin, time.monotonic() - origin)
        )

    def close(self) -> None:
        if self._native_path is not None:
            self._native_path.record(0)

    def events(self) -> list[Event]:
        """The engine's events, then the native path's. Only within each is the order the same."""
        origin, native = self._origin, self._native_path.events() if self._native_path else []
        return [*self._events, *((n, a - origin, b - origin, c - origin) for n, a, b, c in native)]


def write(path: str, workers: Sequence[Sequence[Event]]) -> None:
    entries: list[dict[str, Any]] = []
    for rank, events in enumerate(workers):
        entries.append(
            {"ph": "M", "pid": rank + 1, "name": "process_name", "args": {"name": f"worker {rank}"}}
        )
        tracks: list[float] = []  # Slices of one track must not overlap.
        for label, asked, agreed, ended in sorted(events, key=lambda event: event[1]):
            track = next(
                (i for i, busy_until in enumerate(tracks) if busy_until <= asked), len(tracks)
            )
            tracks[track : track + 1] = [ended]
            for phase, start, end in [("waiting", asked, agreed), ("moving data", agreed, ended)]:
                begin = round(start * 1e6)
                where = {
                    "pid": rank + 1,
                    "tid": track + 1,
                    "ts": begin,
                    "dur": round(end * 1e6) - begin,
                }
                entries.append({"ph": "X", "name": f"{phase}: {label}", "cat": phase, **where})
    with open(path, "w") as file:
        json.dump({"traceEvents": entries, "displayTimeUnit": "ms"}, file)
    logger.warning("graphsync: wrote the timeline to %s\n%s", path, summarize(workers))


def summarize(workers: Sequence[Sequence[Event]]) -> str:
    """A line for each worker, and one for the straggler.

    All workers complete the same collectives in one order, so their events line up.
    """
    count = len(workers[0])
    delay, last = [0.0] * len(workers), [0] * len(workers)
    started = set()
    for events in zip(*workers):
        # Whoever waited least came last. Durations, unlike times, do not mind drifting clocks.
        waits = sorted((agreed - asked, rank) for rank, (_, asked, agreed, _) in enumerate(events))
        last[waits[0][1]] += 1
        if events[0][0] in started:  # The first time, the workers are still setting up.
            delay[waits[0][1]] += waits[-1][0] - waits[0][0]
        started.add(events[0][0])
    lines = [
        f"  worker {rank}: waited {_covered([e[1:3] for e in events]):.3f} s, moved data for "
        f"{sum(e[3] - e[2] for e in events):.3f} s, came last in {last[rank]} of {count}"
        for rank, events in enumerate(workers)
    ]
    *others, most = sorted(delay)
    span = (
        max(event[3] for event in workers[0]) - min(event[1] for event in workers[0])
        if count
        else 0
    )
    if others and most - others[-1] > max(others[-1], _NOTABLE_SHARE * span):
        lines.append(f"  The straggler is worker {delay.index(max(delay))}.")
    return "\n".join(lines)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time that lies in at least one of the spans."""
    total = reach = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reach))
        reach = max(reach, end)
    return total
