"""What a worker says in a round, and what it hears.

A request that has a number is announced by a bit. It is agreed on if no worker lacks that bit. Any
other request is described in full, in a message that rides on the round if it fits.
"""

from __future__ import annotations

import marshal
from typing import Any, NamedTuple, Sequence

from graphsync.engine import exchange, numbers
from graphsync.engine.request import Request
from graphsync.transport.base import Transport

_MARSHAL_VERSION = 2  # Readable by every Python.
_OVERFLOW = 1 << 2 * numbers.COUNT  # Some message has not fitted.
_FRAME_BYTES = 40  # What marshal adds to a payload.


class Message(NamedTuple):
    stuck: int  # Why the worker has called a round without news, if it has.
    descriptions: list[Any]
    payloads: dict[int, Any]  # By number, those that have changed.


class Heard(NamedTuple):
    agreed: list[tuple[Request, Sequence[Any]]]  # With every worker's payload, in one order.
    left: int  # The bits that some worker has announced, and another lacks.
    messages: list[tuple[int, Message]]  # By rank.


class Round:
    """One round, as this worker takes part in it. The constructor sends this worker's message."""

    def __init__(
        self,
        transport: Transport,
        known: numbers.Numbers,
        requests: list[Request],
        describe: bool,
        stuck: int,
    ) -> None:
        self._transport, self._known, self.requests = transport, known, requests
        found = [None] if describe else [known.find(request) for request in requests]
        is_described = None in found or len(set(found)) < len(found)
        self._numbered: dict[Any, Request] = {} if is_described else dict(zip(found, requests))
        self.described = requests if is_described else []
        message, room = Message(stuck, [], {}), transport.payload_bytes
        for request in self.described:
            room -= 3 * _FRAME_BYTES
            payload = request.payload(max(0, room))
            message.descriptions.append(request.describe(payload))
            room -= _length(payload)
        bits = 0
        for number, request in self._numbered.items():
            bits |= 1 << number
            payload = request.payload(max(0, room - _FRAME_BYTES))
            if not known.has_payload(number, transport.rank, payload):
                message.payloads[number] = payload
                room -= _length(payload)
        self._message = marshal.dumps(tuple(message), _MARSHAL_VERSION) if any(message) else b""
        fits = len(self._message) <= transport.payload_bytes
        bits |= (numbers.ALL ^ bits) << numbers.COUNT | (0 if fits else _OVERFLOW)
        transport.offer(bits, self._message if fits else b"")

    def hear(self) -> Heard | None:
        """What the workers have said, or None as long as one of them has not entered the round."""
        ended = self._transport.collect()
        if ended is None:
            return None
        bits, given = ended
        if bits & _OVERFLOW:
            given = dict(enumerate(exchange.share_object(self._transport, self._message)))
        messages = [(rank, Message(*marshal.loads(data))) for rank, data in given.items() if data]
        present, lacking, agreed = bits & numbers.ALL, bits >> numbers.COUNT, []
        for number in numbers.ones(present & ~lacking):
            changes = {rank: m.payloads[number] for rank, m in messages if number in m.payloads}
            agreed.append((self._numbered[number], self._known.payloads(number, changes)))
        return Heard(agreed, present & lacking, messages)


def _length(payload: Any) -> int:
    return len(marshal.dumps(payload, _MARSHAL_VERSION)) + 5
