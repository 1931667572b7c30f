"""Chooses the hosts of a job's next launch. It starts nothing, and is told the time."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

_NOTICE_SECS = 120  # Clouds give from 30 s to 2 minutes.


class Cooldowns:
    """A host's first failure is forgiven. Each further one keeps it out for twice as long."""

    def __init__(self, least_secs: float, most_secs: float) -> None:
        self._least_secs, self._most_secs = least_secs, most_secs
        self._failures: dict[str, tuple[int, float]] = {}  # How many, and when they are forgotten.
        self._barred: dict[str, float] = {}  # Until when.
        self._avoided: dict[str, float] = {}

    def note_failure(self, host: str, now: float, has_trained: bool) -> float:
        """Returns for how long it is left out. One that `has_trained` is still better than none."""
        count, forgotten_at = self._failures.get(host, (0, now))
        count = count + 1 if now < forgotten_at else 1
        secs = min(self._least_secs * 2 ** min(count - 2, 30), self._most_secs) if count > 1 else 0
        self._failures[host] = count, now + secs + 2 * self._most_secs
        (self._avoided if has_trained else self._barred)[host] = now + secs
        return secs

    def note_notice(self, host: str, now: float) -> None:
        self._avoided[host] = now + min(_NOTICE_SECS, self._most_secs)

    def barred(self, now: float) -> set[str]:
        return {host for host, until in self._barred.items() if now < until}

    def avoided(self, now: float) -> set[str]:
        return {host for host, until in self._avoided.items() if now < until}


def choose(
    slots: Mapping[str, int],
    first: Sequence[str],
    avoided: Collection[str],
    least: int,
    most: float,
) -> dict[str, int]:
    """The hosts that come `first` keep their order, so the chief stays with its files."""
    order = list(dict.fromkeys([*(host for host in first if host in slots), *slots]))
    counts: dict[str, int] = {}
    total = 0
    for host in sorted(order, key=avoided.__contains__):
        if total < (least if host in avoided else most):
            counts[host] = int(min(slots[host], most - total))
            total += counts[host]
    return {host: counts[host] for host in order if host in counts}


def with_holders(
    counts: Mapping[str, int], commits: Mapping[str, Mapping[int, list[int]]], most: float
) -> dict[str, int]:
    """A host that alone has a newest commit takes part once more, to hand it on.

    That may be more than the `most`, if there is no other way.
    """
    counts, needed = dict(counts), set(list(counts)[:1])  # Somebody has to take it.
    for key in {key for held in commits.values() for key in held}:
        newest = max(held[key] for held in commits.values() if key in held)
        holders = [host for host, held in commits.items() if held.get(key) == newest]
        holder = next((host for host in holders if host in counts), holders[0])
        counts.setdefault(holder, 1)
        needed.add(holder)
    for host in reversed(list(counts)):
        excess = max(0, sum(counts.values()) - most)
        least = 1 if host in needed else 0
        counts[host] = int(max(least, counts[host] - excess))
    return {host: count for host, count in counts.items() if count}
