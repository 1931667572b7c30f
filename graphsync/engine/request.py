"""One worker's call of one collective."""

from __future__ import annotations

import abc
import hashlib
import os
import sys
import threading
from typing import Any, Hashable, NamedTuple, Sequence, Tuple

from graphsync.transport.base import Transport
from graphsync.util.errors import RunError
from graphsync.util.tf_compat import tf

# What the workers must agree on, as (subject, value) pairs that a person can read.
Terms = Sequence[Tuple[str, str]]

IMMEDIATE = "immediate"  # The key of all immediate calls, which therefore pair in call order.

_LIBRARIES = tuple(
    {
        os.path.dirname(os.path.dirname(__file__)) + os.sep,
        os.path.dirname(sys.modules[tf.Tensor.__module__].__file__ or "").rsplit("python", 1)[0],
    }
)


def digest(value: Any) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


class Context(NamedTuple):
    """What the workers must agree on besides the arrays: a name, or a list of variables."""

    signature: bytes = b""
    terms: Terms = ()


def label_call(kind: str, name: str | None = None) -> str:
    """Names a collective by the user's line that asks for it: `allreduce "loss" (train.py:41)`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    quoted = "" if name is None else f' "{name}"'
    return f"{kind}{quoted} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"


class Request(abc.ABC):
    """It pairs with the requests of the same `key` on the other workers, first with first."""

    key: Hashable = IMMEDIATE
    label = ""
    context = Context()
    run: float | None = None  # Marks the requests of one `Session.run`.
    timeout_secs: float | None = None  # Overrides the job's limit.
    updates: int | None = None  # For gradients: how often earlier results were applied.
    signature: Any  # Equal on two workers if `terms` is.

    waits_inline = True  # The thread that submits it may stay with it for a moment.
    in_a_crowd = False  # Many others are likely to share its round.
    asked = 0.0  # When it was submitted.
    result: Any = None
    error: RunError | None = None
    done = False

    def __init__(self) -> None:
        self._unchanged = threading.Lock()
        self._unchanged.acquire()

    @abc.abstractmethod
    def terms(self) -> Terms:
        """Spells out the signature, the operation first."""

    @abc.abstractmethod
    def note(self, room: int) -> Any:
        """What to send along with the request: its data, if that fits in `room` bytes."""

    def execute(self, transport: Transport, notes: Sequence[Any]) -> Any:
        """Moves the data and returns the result. All workers call it together."""
        raise NotImplementedError

    @classmethod
    def execute_all(cls, transport: Transport, group: Sequence[tuple[Any, Any]]) -> list[Any]:
        """The results of the (request, notes) that one round has completed."""
        return [request.execute(transport, notes) for request, notes in group]

    def finish(self, result: Any = None, error: RunError | None = None) -> None:
        self.result, self.error, self.done = result, error, True
        self.nudge()

    def nudge(self) -> None:
        """Ends `linger`."""
        try:
            self._unchanged.release()
        except RuntimeError:
            pass  # The last nudge has not been taken yet.

    def linger(self, seconds: float) -> None:
        self._unchanged.acquire(timeout=seconds)

    def wait(self) -> None:
        while not self.done:
            self._unchanged.acquire()

    def outcome(self) -> Any:
        if self.error is not None:
            raise self.error.again()
        return self.result
