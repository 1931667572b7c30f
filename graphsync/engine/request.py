"""One worker's call of one collective."""

from __future__ import annotations

import abc
import functools
import hashlib
import threading
from typing import Any, Callable, Hashable, List, NamedTuple, Sequence

import numpy as np

from graphsync.engine.reports import ArrayLayout, Terms, describe_arrays
from graphsync.transport.base import Transport
from graphsync.util import frames
from graphsync.util.errors import RunError

# Gives every worker's value. All workers call it together.
ShareObject = Callable[[Any], List[Any]]

IMMEDIATE = "immediate"  # The key of all immediate calls, which therefore pair in call order.
# A worker that waits under this key has ended its training loop, and will ask for nothing else.
END_OF_TRAINING = "end of training"
# A request under this key is refused if the chief has gone on to an immediate call instead.
START_OF_TRAINING = "start of training"
# A worker that waits under this key is out of data, and stands in for itself until all are.
JOIN = "join"


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")


_digest_of_layout = functools.lru_cache(maxsize=1024)(digest)  # Steps repeat their shapes.


class Context(NamedTuple):
    """What the workers must agree on besides the arrays: a name, or a list of variables."""

    signature: int = 0
    terms: Terms = ()

    def plus(self, subject: str, value: object) -> Context:
        return Context(digest((value, self.signature)), [(subject, repr(value)), *self.terms])


class Transfer(abc.ABC):
    """How one kind of collective moves arrays through the host."""

    operation: str  # With the arguments that must agree, as in "broadcast from root 1".
    rows_may_differ = False
    may_wait_for_ever = False  # With no warning either: the worker is idle.

    def prepare(self, values: Sequence[np.ndarray]) -> Any:
        """Works on the values before the agreement. `payload` and `execute` get the result."""
        return values

    @abc.abstractmethod
    def payload(self, prepared: Any, room: int) -> Any:
        """What travels with the request: the data itself, if it fits in `room` bytes."""

    @abc.abstractmethod
    def execute(self, transport: Transport, prepared: Any, payloads: Sequence[Any]) -> Any:
        """Moves the data and returns the results. All workers call it together."""

    def stand_in(self, layout: ArrayLayout, joined: Sequence[int]) -> Callable[..., Request] | None:
        """A picklable function that makes the request of a worker that has joined, if any can."""
        return None

    def among(self, count: int) -> Transfer:
        """This transfer, with any mean taken over so many workers."""
        return self


class Request:
    """A call of a collective. It pairs with the other workers' of the same `key`, in order."""

    key: Hashable = IMMEDIATE
    label = ""
    context = Context()
    step_id: float | None = None  # The same for all requests of one `Session.run`.
    timeout_secs: float | None = None  # Overrides the job's limit.
    updates: int | None = None  # For gradients: how often earlier results were applied.
    failed_runs = 0  # How many runs have lost the result of a collective.
    steps: int | None = None  # How often this collective has run before.
    problem: str | None = None  # What is wrong with this worker's arguments.
    is_ambiguous = False  # Another thread has asked for the same at the same time.
    is_prefetched = False  # A dataset has asked for it, and perhaps nobody will read the result.
    # A hint may differ between partners. If it does, `examine` says whether they are partners.
    hint: Any = None
    examine: Callable[[ShareObject], RunError | None]

    waits_inline = True  # The thread that submits it may stay with it for a moment.
    is_one_of_many = False  # Many others are likely to share its round.
    # The thread that finishes it calls these two.
    before_done: Callable[[Request], None] = staticmethod(lambda request: None)
    after_done: Callable[[], None] = staticmethod(lambda: None)
    asked = 0.0  # When it was submitted.
    result: Any = None
    error: RunError | None = None
    done = False

    def __init__(self, transfer: Transfer, values: Sequence[np.ndarray]) -> None:
        self.transfer = transfer
        first = 1 if transfer.rows_may_differ else 0
        self.layout = tuple(
            [(object if v.dtype.kind in "OSU" else v.dtype, v.shape[first:]) for v in values]
        )
        self._prepared = self._prepare(values)
        self._unchanged = threading.Lock()
        self._unchanged.acquire()

    def _prepare(self, values: Sequence[np.ndarray]) -> Any:
        return self.transfer.prepare(values)

    def signature(self) -> tuple[int, int, int, int | None]:
        """What partners must agree on. It is equal on two workers if their `terms` are."""
        arrays = _digest_of_layout((self.transfer.operation, self.layout))
        return arrays, self.context.signature, self.failed_runs, self.updates

    def describe(self, payload: Any) -> tuple[Any, ...]:
        """The request's key, and the fields of an `Entry`."""
        flags = self.is_ambiguous, self.is_prefetched
        return (self.key, self.signature(), self.hint, payload, self.problem, *flags)

    def terms(self) -> Terms:
        """Spells out the signature, from the general to the particular."""
        return [
            ("operation", self.transfer.operation),
            ("failed runs", str(self.failed_runs)),
            *self.context.terms,
            *describe_arrays(self.layout, self.transfer.rows_may_differ),
            ("updates applied", str(self.updates)),
        ]

    @property
    def may_be_numbered(self) -> bool:
        is_special = self.key in (START_OF_TRAINING, END_OF_TRAINING, JOIN)
        return not (is_special or self.problem or self.is_ambiguous or self.is_prefetched)

    def is_abandoned(self) -> bool:
        """Whether a dataset has asked for it, and so keeps its Session from closing."""
        return self.is_prefetched and frames.some_thread_is_in("session.py", ("close", "__del__"))

    def payload(self, room: int) -> Any:
        return self.transfer.payload(self._prepared, room // 32 if self.is_one_of_many else room)

    def execute(self, transport: Transport, payloads: Sequence[Any]) -> None:
        prepared, self._prepared = self._prepared, None
        self.finish(self.transfer.execute(transport, prepared, payloads))

    def execute_among(self, transport: Transport, count: int, share: ShareObject) -> None:
        """Runs it while only `count` workers count. Those that have joined have sent no payload."""
        prepared, self._prepared = self._prepared, None
        payloads = share(self.transfer.payload(prepared, 0))
        self.finish(self.transfer.among(count).execute(transport, prepared, payloads))

    def finish(self, result: Any = None, error: RunError | None = None) -> None:
        self.result, self.error = result, error
        self.before_done(self)
        self.done = True
        self.nudge()
        self.after_done()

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
