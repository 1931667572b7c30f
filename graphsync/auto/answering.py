"""`graphsync plan`: runs the script until its first training step, and prints the predictions."""

from __future__ import annotations

import json
import math
import sys
from typing import Any, Iterator, NoReturn, Sequence, TextIO

import numpy as np

from graphsync.analysis import ancestry
from graphsync.auto import large_variables, room
from graphsync.auto.chief import Call, Chief
from graphsync.auto.flags import Question
from graphsync.auto.prediction import Prediction, Predictor
from graphsync.auto.room import Limit, Reading
from graphsync.auto.sessions import FetchSet, SessionState
from graphsync.check import files
from graphsync.cluster import memory
from graphsync.compat import Tensor, tf
from graphsync.ops import variables
from graphsync.ops.lowering import extension
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.memory import footprint
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import Unsplittable
from graphsync.process.exits import exit_now
from graphsync.runtime.job import Job
from graphsync.util.byte_sizes import describe

_SHARE_TO_ALLOCATE = 0.25  # Of the free memory. A restore needs a second copy.


class Answerer(Chief):
    """A chief that runs the script up to its first training step, and then answers."""

    protects_files = True

    def __init__(self, job: Job, question: Question, output: TextIO) -> None:
        super().__init__(job, False, None, Limit(None, 1))
        self._question, self._output = question, output

    def _run(self, call: Call, has_options: bool) -> list[Any]:
        state = call.state
        if trains(call.fetch_set):
            self._answer(call)
        absent = _absent_variables(state)
        if absent.isdisjoint(call.fetch_set.reach.used):
            return super()._run(call, has_options)
        return _run_without(state, call.fetch_set, call.inputs, absent)

    def on_script_end(self, error: BaseException | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._fail("the script has ended without a training step in a Session")

    def _fail(self, reason: str) -> NoReturn:
        print(f"graphsync plan: {reason}", file=sys.stderr)
        files.remove_scratch_folder()
        exit_now(1)

    def _answer(self, call: Call) -> NoReturn:
        files.protect()
        line, step = call.kind.record.line, call.kind.watch.step
        try:
            if step is None:
                raise Unsplittable(call.kind.record.unestimated or "it computes nothing")
            self._take_input(call, step)
            empty = self._empty_worker(call.state)
            predictor = Predictor(call.kind.request, call.inputs, empty)
            found = list(map(predictor.predict, _counts_up_to(self._question.workers)))
        except Unsplittable as error:
            self._fail(f"the chief would run the step at {line} alone and whole, as {error}")
        if self._question.as_json:
            print(json.dumps(_as_json(line, empty, found), indent=2), file=self._output, flush=True)
        else:
            print(*_table(line, empty, found), sep="\n", file=self._output, flush=True)
        files.remove_scratch_folder()
        exit_now(0)  # The script's threads may never end.

    def _empty_worker(self, state: SessionState) -> Reading:
        limit, reading = self._question.memory, state.holding.read_memory()
        if self._question.on_cards or reading.device is footprint.GPU:
            return room.of_empty_card(reading.limit if limit is None else room.pool_within(limit))
        absent = _absent_variables(state)
        held = [op for op in state.sess.graph.get_operations() if op.name not in absent]
        used = reading.used - sum(map(variables.bytes_held_by, held))
        return reading._replace(limit=limit or reading.limit, used=used)


def trains(fetch_set: FetchSet) -> bool:
    """Whether the run changes a trained variable, other than by setting it."""
    if not (fetch_set.reach.computes and fetch_set.reach.written):
        return False
    ops = ancestry.ancestors([*fetch_set.fetches, *fetch_set.targets])
    trained = next(iter(ops)).graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    writes = [op for op in ops if not ancestry.is_write(op) or ancestry.is_relative(op)]
    return not roles.written_by(writes).isdisjoint(variable.op.name for variable in trained)


def _absent_variables(state: SessionState) -> set[str]:
    """The large variables, if this machine lacks the memory for them. They are not initialized."""
    graph = state.sess.graph
    known = vars(state).setdefault("absent_variables", {})
    if graph.version not in known:
        large = large_variables.among(graph.get_operations())
        is_too_much = (
            sum(map(variables.bytes_held_by, large)) > _SHARE_TO_ALLOCATE * memory.free_bytes()
        )
        known[graph.version] = (
            {op.name for op in large} if is_too_much or any(known.values()) else set()
        )
    return known[graph.version]


def _run_without(
    state: SessionState, fetch_set: FetchSet, feeds: Inputs, absent: set[str]
) -> list[Any]:
    """Makes a run as if the `absent` variables were initialized.

    What depends on their values is left out, or is 0.
    """
    graph = state.sess.graph
    ops = ancestry.ancestors([*fetch_set.fetches, *fetch_set.targets])
    questions = [
        op for op in ops if op.type.endswith(("IsVariableInitialized", "VarIsInitializedOp"))
    ]
    questions = [op for op in questions if op.inputs[0].op.name in absent]
    given = {**feeds, **{op.outputs[0].name: np.array(True) for op in questions}}
    restores = [op for op in ops if op.type == "RestoreV2"]  # One op reads all the tensors.
    starts = [*map(graph.get_operation_by_name, absent), *restores]
    left_out = ancestry.descendants(starts, ops.difference(questions))
    targets = [op for op in ops - left_out if ancestry.is_write(op) or op in fetch_set.targets]
    if restores:
        held = graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        small = [v for v in held if v.op.name in fetch_set.reach.written - absent]
        targets += [variable.initializer for variable in small]
    fetches = [t.name for t in fetch_set.fetches if t.op not in left_out and t.name not in given]
    found = dict(given)
    if fetches or targets:
        run = extension.make_callable(state.sess, given, fetches, [op.name for op in targets])
        found.update(zip(fetches, run(*given.values())))
    return [found[t.name] if t.name in found else _zeros_like(t) for t in fetch_set.fetches]


def _zeros_like(tensor: Tensor) -> bytes | np.ndarray:
    if tensor.dtype == tf.string:
        return b""
    shape = [length or 1 for length in tensor.shape.as_list()] if tensor.shape.ndims else []
    return np.broadcast_to(np.zeros((), tensor.dtype.base_dtype.as_numpy_dtype), shape)[()]


def _counts_up_to(most: int) -> list[int]:
    return [*(2**power for power in range(math.ceil(math.log2(most)))), most]


def _method(empty: Reading) -> str:
    device = empty.device
    return (
        f"Times are predictions: each op at {device.operations_per_sec / 1e9:,.0f} GFLOP/s and "
        f"{device.bytes_per_sec / 1e9:,.0f} GB/s, "
        f"and the wire at {device.wire_bytes_per_sec / 1e9:,.0f} GB/s."
    )


def _as_json(line: str, empty: Reading, found: Sequence[Prediction]) -> dict[str, Any]:
    return {
        "step": line,
        "device": "GPU" if empty.device is footprint.GPU else "CPU",
        "limit_bytes": int(empty.limit),
        "method": _method(empty),
        "plans": [each._asdict() for each in found],
    }


def _table(line: str, empty: Reading, found: Sequence[Prediction]) -> Iterator[str]:
    where = "card" if empty.device is footprint.GPU else "worker"
    yield f"The step at {line}, with {describe(empty.limit)} for each {where}:"
    rows = [["workers", "work on each", "peak memory", "parts", "done again", "variables split"]]
    rows[0] += ["on the wire", "time"]
    rows += map(_cells, found)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths))
    causes: dict[str, list[str]] = {}
    for each in found:
        if each.held_back:
            causes.setdefault("; ".join(each.held_back), []).append(str(each.workers))
    yield from (f"On {', '.join(counts)}: {cause}" for cause, counts in causes.items())
    yield _method(empty)


def _cells(found: Prediction) -> list[str]:
    split = f"{len(found.split_variables)} ({describe(found.split_variable_bytes)})"
    return [
        str(found.workers),
        f"{found.work_share:.0%}",
        describe(found.peak_bytes),
        str(found.parts),
        f"{found.repeated_share:.0%}",
        split if found.split_variables else "none",
        describe(found.wire_bytes),
        "does not fit" if found.predicted_secs is None else f"{found.predicted_secs:.3g} s",
    ]
