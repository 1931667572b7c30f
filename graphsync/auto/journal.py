"""Keeps what a run's random ops and Python functions have given, so that it can be repeated."""

from __future__ import annotations

import collections
import copy
import functools
from typing import Any, Callable, Sequence

from graphsync import compat
from graphsync.auto.streams import Streams
from graphsync.compat import tf
from graphsync.ops.lowering.operands import as_array
from graphsync.partition.lowering.lowered import Branch, Call, Lowered, Purpose
from graphsync.partition.step.nodes import Node


class Journal:
    """What the ops with effects have given in one `Session.run`, however often it is attempted."""

    def __init__(self) -> None:
        self.kept: dict[str, list[Any]] = collections.defaultdict(list)  # By op, for each turn.
        self.branches: set[Branch] = set()  # Those that a replay has taken.
        self.is_committed = False  # Something has changed that cannot be undone.
        self._used: dict[str, int] = collections.Counter()

    def rewind(self) -> None:
        self._used.clear()

    def outputs(self, node: Node, produce: Callable[[], Any]) -> Any:
        """The outputs that the op gave in this turn of an earlier attempt, or else new ones."""
        kept, turn = self.kept[node.name], self._used[node.name]
        if turn == len(kept):
            kept.append(produce())
        self._used[node.name] += 1
        return kept[turn]


class Callbacks:
    """The Python functions behind the PyFuncs of one Session's plans. They use the `journal`."""

    def __init__(self, streams: Streams) -> None:
        self.journal = Journal()
        self._streams = streams

    def bind(self, plans: Sequence[Lowered], graph_def: tf.GraphDef, owner: object) -> None:
        """Gives those PyFuncs their tokens, which work for as long as the `owner` lives."""
        calls = {name: call for plan in plans for name, call in plan.calls.items()}
        for node in graph_def.node:
            if node.name in calls:
                function = self._function(calls[node.name])
                node.attr["token"].s = compat.register_callback(owner, function).encode()

    def _function(self, call: Call) -> Callable[..., Any]:
        if call.purpose is Purpose.COMMIT:
            return lambda: setattr(self.journal, "is_committed", True)
        if call.purpose is Purpose.BRANCH:
            return lambda way: self.journal.branches.add((call.name, bool(way)))
        assert call.node is not None
        if call.purpose is Purpose.RECORD:
            return functools.partial(self._record, call.node)
        if call.purpose is Purpose.REPLAY:
            return functools.partial(self._replay, call.node)
        if call.purpose is Purpose.DRAW:
            return functools.partial(self._call, call.node, self._streams.drawing(call.node))
        function = compat.python_function(call.node.attr("token").decode())
        # The function may reuse the arrays that it returns.
        return functools.partial(self._call, call.node, lambda *a: copy.deepcopy(function(*a)))

    def _call(self, node: Node, function: Callable[..., Any], *given: Any) -> Any:
        return self.journal.outputs(node, lambda: function(*given))

    def _record(self, node: Node, *outputs: Any) -> None:
        self.journal.kept[node.name].append([as_array(copy.deepcopy(each)) for each in outputs])

    def _replay(self, node: Node) -> Sequence[Any] | None:
        def fail() -> None:
            raise RuntimeError(f"{node.name} runs more often when split than when whole")

        return self.journal.outputs(node, fail) if node.dtypes else None
