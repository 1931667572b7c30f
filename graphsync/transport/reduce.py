"""The allreduce of a list of arrays."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import numpy as np

from graphsync.transport import arrays
from graphsync.transport.base import Transport
from graphsync.transport.reports import describe_arrays
from graphsync.transport.request import Request, Terms, digest


class ReducePlan:
    """What can be worked out once for arrays of given shapes and dtypes, and used at each step."""

    def __init__(self, values: Sequence[np.ndarray], op: str, fuse_bytes: int) -> None:
        self.op = op
        self.shapes = [value.shape for value in values]
        self.terms = [("operation", f"allreduce {op}"), *describe_arrays(values)]
        self.signature = digest(self.terms)
        groups: dict[Any, list[int]] = {}
        for index, value in enumerate(values):
            groups.setdefault(value.dtype if value.nbytes < fuse_bytes else index, []).append(index)
        # A transfer is one large array, or all the small ones of one dtype.
        self.transfers = []
        self.nbytes = 0
        for members in groups.values():
            span = slice(self.nbytes, self.nbytes + sum(values[i].nbytes for i in members))
            self.transfers.append((members, values[members[0]].dtype, span))
            self.nbytes = arrays.round_up(span.stop)
        self._spare: np.ndarray | None = None

    def buffer(self) -> np.ndarray:
        """Memory for the results. Fresh pages cost more than the reduction, so it is reused.

        TensorFlow may keep a py_func's output, as a variable's value for one. Every view holds a
        reference to the memory's owner, so the count of those shows whether anything has.
        """
        if self._spare is None or sys.getrefcount(self._spare.base) > self._idle_count:
            self._spare = arrays.aligned_bytes(self.nbytes)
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
        if self._plan.nbytes > room:
            return None
        return [self._flat(members).tobytes() for members, _, _ in self._plan.transfers]

    def execute(self, transport: Transport, notes: Sequence[Any]) -> list[np.ndarray]:
        plan = self._plan
        op, divisor = ("sum", transport.size) if plan.op == "mean" else (plan.op, 1)
        memory = plan.buffer()
        results = list(self._values)
        for number, (members, dtype, span) in enumerate(plan.transfers):
            out = memory[span].view(dtype)
            if notes[0] is None:
                transport.allreduce(self._flat(members), out, op, divisor)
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
            return self._values[members[0]].ravel()
        joined = np.concatenate([arrays.as_bytes(self._values[index]) for index in members])
        return joined.view(self._values[members[0]].dtype)
