"""Predicts what --auto would do with one training step, on some number of workers."""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence

from graphsync.auto import large_variables, shortage
from graphsync.auto.fitting import DoesNotFit, Fitter, Graphs, Variant
from graphsync.auto.records import describe_obstacles
from graphsync.auto.room import Reading
from graphsync.auto.watching import BYTES_TO_PREPARE_AN_OP
from graphsync.compat import Operation
from graphsync.ops import variables
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.memory import footprint, search
from graphsync.partition.memory.footprint import Amounts, Footprint
from graphsync.partition.memory.search import Fit
from graphsync.partition.plan import Options
from graphsync.partition.sharding import NeedsWhole
from graphsync.partition.step.nodes import Unsplittable
from graphsync.partition.step.step import Form, Request
from graphsync.util import byte_sizes


class Prediction(NamedTuple):
    workers: int
    fits: bool
    work_share: float  # Of the step's operations, on each worker.
    peak_bytes: int  # Of the busiest worker. If it does not fit, the least that would do.
    parts: int
    passes: int
    repeated_share: float
    split_variables: Sequence[str]
    split_variable_bytes: int
    wire_bytes: int  # What a worker receives in a step, on average.
    predicted_secs: float | None
    held_back: Sequence[str]


class Predictor:
    def __init__(self, request: Request, inputs: Inputs, empty: Reading) -> None:
        """`empty` is that of a worker that has the script's graph, and none of its variables."""
        self._request, self._inputs, self._empty = request, inputs, empty
        self._held = [op for op in request.graph.get_operations() if variables.bytes_held_by(op)]
        self._large = large_variables.among(self._held)
        self._fitter = Fitter(request, Options(), 1)
        self._whole_bytes = self._fitter.whole_bytes(inputs, empty.device)
        self._rows = Graphs(request, Variant(Form.SPLIT, is_pruned=False), Options())

    def predict(self, workers: int) -> Prediction:
        """The prediction for so many workers. It makes the choices of a job, in the same order."""
        graph, room = self._request.graph, self._empty.limit - self._empty.used
        is_on_card = self._empty.device is footprint.GPU
        split = set(large_variables.to_split(self._large, graph, workers, room, is_on_card))
        reading, reserved = self._reading(split, workers), self._bytes_to_prepare_whole()
        if not split and self._whole_bytes <= reading.room(reserved).device:
            return self._unlimited(workers, reading)
        left = set(self._large) if workers > 1 else set()
        while True:
            try:
                return self._cut(workers, split)
            except NeedsWhole as error:
                shape = variables.static_shape(graph.get_operation_by_name(error.name))
                left = {op for op in left if variables.static_shape(op) != shape}
                split &= left
            except DoesNotFit as error:
                if split == left or error.smallest is None:
                    return self._failing(workers, split, error)
                split = set(left)

    def _reading(self, split: Collection[Operation], workers: int) -> Reading:
        sizes = [variables.bytes_held_by(op) / (workers if op in split else 1) for op in self._held]
        return self._empty._replace(used=self._empty.used + sum(sizes))

    def _bytes_to_prepare_whole(self) -> int:
        return BYTES_TO_PREPARE_AN_OP * len(self._fitter.whole.step.order)

    def _peak(self, reading: Reading, step_bytes: float, reserved: float) -> int:
        return int(reading.used + step_bytes + (0 if reading.device is footprint.GPU else reserved))

    def _unlimited(self, workers: int, reading: Reading) -> Prediction:
        """For a step that fits. The chief runs it whole at first, and that is the job's peak."""
        graphs, held_back = self._fitter.whole, []
        sized = graphs.sized(*graphs.find(self._inputs), reading.device)
        try:
            if workers > 1:
                rows = self._rows.sized(*self._rows.find(self._inputs), reading.device)
                if rows.amounts.rows < rows.amounts.graph.plan.least_rows(workers):
                    raise Unsplittable("its batch has too few rows for the workers")
                sized, held_back = rows, describe_obstacles(rows.amounts.graph.plan.cost)
        except Unsplittable as error:
            held_back = [f"the chief runs it alone, as {error}"]
        graph, is_split = sized.amounts.graph, sized.amounts.graph.plan.cost.share > 0
        shared = Footprint(sized.amounts, workers if is_split else 1, 1)
        wire_bytes = sum(map(shared.wire_bytes, graph.tasks))
        secs = sum(shared.secs(task, False) for task in graph.tasks)
        return Prediction(
            workers=workers,
            fits=True,
            work_share=_work_share(sized.amounts, shared.workers),
            peak_bytes=self._peak(reading, self._whole_bytes, self._bytes_to_prepare_whole()),
            parts=1,
            passes=1,
            repeated_share=0.0,
            split_variables=[],
            split_variable_bytes=0,
            wire_bytes=int(wire_bytes),
            predicted_secs=secs + wire_bytes / reading.device.wire_bytes_per_sec,
            held_back=held_back,
        )

    def _cut(self, workers: int, split: Collection[Operation]) -> Prediction:
        shares = large_variables.layouts_of(list(split), self._request.graph)
        fitter = self._fitter.with_options(Options(shares=shares), workers)
        reading, reserved = self._reading(split, workers), fitter.bytes_to_prepare(self._inputs)
        _, sized, fit = fitter.search(self._inputs, reading, reserved)
        peak = self._peak(reading, fit.usage.device, reserved)
        return _of_fit(workers, fit, sized.amounts, split, peak)

    def _failing(self, workers: int, split: Collection[Operation], error: DoesNotFit) -> Prediction:
        reading = self._reading(split, workers)
        reserved = self._fitter.bytes_to_prepare(self._inputs)
        if error.smallest is None:
            enough = reading.limit_for(self._whole_bytes, reserved)
            found, reason = self._unlimited(1, reading), f"it cannot be cut, as {error}"
        else:
            fit, amounts = error.smallest
            enough = reading.limit_for(fit.usage.device, reserved)
            found = _of_fit(workers, fit, amounts, split, 0)
            reason = f"its largest tensor is made at {shortage.largest_line(fit, amounts)}"
        needs = f"it needs --memory {byte_sizes.as_option(shortage.MARGIN * enough)}"
        return found._replace(
            workers=workers,
            fits=False,
            peak_bytes=int(enough),
            predicted_secs=None,
            held_back=[needs, reason],
        )


def _work_share(amounts: Amounts, workers: int) -> float:
    share = amounts.graph.plan.cost.share
    return share / workers + 1 - share


def _of_fit(
    workers: int, fit: Fit, amounts: Amounts, split: Collection[Operation], peak: int
) -> Prediction:
    cut, wire_bytes = Footprint(amounts, fit.workers, fit.parts), 0.0
    for segment in fit.segments:
        runs = fit.parts if segment.is_per_part else 1
        wire_bytes += runs * sum(map(cut.wire_bytes, segment.tasks))
    held_back = describe_obstacles(fit.graph.plan.cost)
    if fit.workers < workers or (workers > 1 and not search.most_parts(amounts, workers)):
        held_back.append("its batch has too few rows for the workers")
    return Prediction(
        workers=workers,
        fits=True,
        work_share=_work_share(amounts, fit.workers),
        peak_bytes=peak,
        parts=fit.parts,
        passes=max(1, fit.passes),
        repeated_share=fit.repeated_share(amounts),
        split_variables=sorted(op.name for op in split),
        split_variable_bytes=sum(map(variables.bytes_held_by, split)),
        wire_bytes=int(wire_bytes),
        predicted_secs=fit.usage.secs,
        held_back=held_back,
    )
