"""Small numbers for the requests that have been agreed on before, so that a bit can announce them.

All workers run the same requests in the same order, and so hand out the same numbers.
"""

from __future__ import annotations

from typing import Any, Hashable, Iterator, Sequence

from graphsync.engine.request import Request

COUNT = 1024  # When all are taken, the oldest is given anew.
ALL = (1 << COUNT) - 1
_MOST_COUNTS = 4 * COUNT
_DATA = object()  # In place of a payload that is not worth keeping, as the next will differ.


def ones(bits: int) -> Iterator[int]:
    """The places of the bits that are set."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class Numbers:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._descriptions: dict[int, Any] = {}
        self._payloads: dict[int, Sequence[Any]] = {}  # Every worker's last. Only changes travel.
        self._updates: dict[Hashable, int] = {}
        self._given = 0

    def find(self, request: Request) -> int | None:
        return self._numbers.get(self._describe(request)) if request.may_be_numbered else None

    def keys(self, bits: int) -> list[Hashable]:
        return [self._descriptions[number][0] for number in ones(bits)]

    def has_payload(self, number: int, rank: int, payload: Any) -> bool:
        return self._payloads[number][rank] == payload

    def payloads(self, number: int, changes: dict[int, Any]) -> Sequence[Any]:
        """Every worker's payload, given those that have changed."""
        payloads = self._payloads[number]
        if changes:
            payloads = [changes.get(rank, payload) for rank, payload in enumerate(payloads)]
            self._keep(number, payloads)
        return payloads

    def give(self, request: Request, payloads: Sequence[Any]) -> None:
        """Gives a number to a request that all workers have described alike."""
        description = self._describe(request)
        if request.may_be_numbered and description not in self._numbers:
            number, self._given = self._given % COUNT, self._given + 1
            self._numbers.pop(self._descriptions.get(number), None)
            self._numbers[description], self._descriptions[number] = number, description
            self._keep(number, payloads)

    def note_updates(self, request: Request) -> None:
        """Remembers the count of updates that a request has, when it is run."""
        if request.updates is not None:
            if len(self._updates) > _MOST_COUNTS:
                self._updates.clear()
            self._updates[request.key] = request.updates

    def _describe(self, request: Request) -> Hashable:
        """What stays the same about a request from step to step.

        Its count of updates does not, but grows by the same amount.
        """
        *steady, updates = request.signature()
        growth = None if updates is None else updates - self._updates.get(request.key, 0)
        return (request.key, request.hint, growth, *steady)

    def _keep(self, number: int, payloads: Sequence[Any]) -> None:
        self._payloads[number] = [
            _DATA if p and isinstance(p, (bytes, list)) else p for p in payloads
        ]
