"""The allreduce of a list of arrays."""

from __future__ import annotations

import itertools
import sys
from typing import Any, Collection, Sequence

import numpy as np

from graphsync.engine.reports import describe_arrays
from graphsync.engine.request import Request, Terms, digest
from graphsync.transport.base import Pair, Transport
from graphsync.util import arrays


class ReducePlan:
    """What can be worked out once for arrays of given shapes and dtypes, and used at each step."""

    def __init__(
        self, values: Sequence[np.ndarray], op: str, fuse_bytes: int, ours: Collection[int] = ()
    ) -> None:
        """`ours` holds the positions of the arrays that may be overwritten with their results."""
        self.op = op
        self.shapes = [value.shape for value in values]
        self.terms = [("operation", f"allreduce {op}"), *describe_arrays(values)]
        self.signature = digest(self.terms)
        self.nbytes = sum(value.nbytes for value in values)
        groups: dict[Any, list[int]] = {}
        for index, value in enumerate(values):
            groups.setdefault(value.dtype if value.nbytes < fuse_bytes else index, []).append(index)
        # A transfer is one large array, or all the small ones of one dtype. It has a span of the
        # buffer for its result, unless it is reduced in place.
        self.transfers: list[tuple[list[int], np.dtype, slice | None]] = []
        self._buffer_bytes = 0
        for members in groups.values():
            span = None
            if len(members) > 1 or members[0] not in ours:
                start = self._buffer_bytes
                span = slice(start, start + sum(values[index].nbytes for index in members))
                self._buffer_bytes = arrays.round_up(span.stop)
            self.transfers.append((members, values[members[0]].dtype, span))
        self._spare: np.ndarray | None = None

    def buffer(self) -> np.ndarray:
        """Memory for the results. Fresh pages cost more than the reduction, so it is reused.

        TensorFlow may keep a py_func's output, as a variable's value for one. Every view holds a
        reference to the memory's owner, so the count of those shows whether anything has.
        """
        if self._spare is None or sys.getrefcount(self._spare.base) > self._idle_count:
            self._spare = arrays.aligned_bytes(self._buffer_bytes)
            self._idle_count: int = sys.getrefcount(self._spare.base)
        return self._spare


class Reduce(Request):
    def __init__(self, plan: ReducePlan, values: Sequence[np.ndarray]) -> None:
        super().__init__()
        self._plan = plan
        self._values = values
        self.signature = plan.signature

    def terms(self) -> Terms:
        return self._plan.terms

    def note(self, room: int) -> list[bytes] | None:
        if self._plan.nbytes > (room // 32 if self.in_a_crowd else room):
            return None
        return [self._flat(members).tobytes() for members, _, _ in self._plan.transfers]

    @classmethod
    def execute_all(cls, transport: Transport, group: Sequence[tuple[Any, Any]]) -> list[Any]:
        results = []
        for name, requests in itertools.groupby(group, lambda pair: pair[0]._plan.op):
            op, divisor = ("sum", transport.size) if name == "mean" else (name, 1)
            pairs: list[Pair] = []
            results += [request._prepare(notes, op, divisor, pairs) for request, notes in requests]
            if pairs:
                transport.allreduce_many(pairs, op, divisor)
        return results

    def _prepare(
        self, notes: Sequence[Any], op: str, divisor: int, pairs: list[Pair]
    ) -> list[np.ndarray]:
        """Returns the results. Those whose data was not in the notes are yet to be filled."""
        plan = self._plan
        memory = plan.buffer()
        results = list(self._values)
        for number, (members, dtype, span) in enumerate(plan.transfers):
            out = self._flat(members) if span is None else memory[span].view(dtype)
            if None in notes:
                pairs.append((out if span is None else self._flat(members), out))
            elif out.size:
                parts = [np.frombuffer(note[number], dtype) for note in notes]
                arrays.combine(parts, op, divisor, out)
            start = 0
            for index in members:
                stop = start + results[index].size
                results[index] = out[start:stop].reshape(plan.shapes[index])
                start = stop
        self._values = ()
        return results

    def _flat(self, members: Sequence[int]) -> np.ndarray:
        if len(members) == 1:
            flat = self._values[members[0]].ravel()
            return flat if flat.flags.aligned else flat.copy()
        joined = np.concatenate([arrays.as_bytes(self._values[index]) for index in members])
        return joined.view(self._values[members[0]].dtype)
