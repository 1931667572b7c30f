"""`--auto --check`: runs the first steps both split and whole, and names the first op to differ."""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

import numpy as np

from graphsync.auto.replicas import Replicas
from graphsync.auto.steps import Kind, Record
from graphsync.check import files
from graphsync.cluster import world
from graphsync.partition import nodes, roles
from graphsync.partition.plan import Inputs, Plan
from graphsync.partition.step import Step
from graphsync.process.exits import exit_now
from graphsync.runtime.job import Job
from graphsync.util import frames

STEPS = 6


def difference(split: Any, whole: Any) -> str | None:
    """None if it is no more than rounding."""
    split, whole = np.asarray(split), np.asarray(whole)
    if split.shape != whole.shape:
        return f"its shape is {split.shape} when split, and {whole.shape} when whole"
    if whole.dtype.kind in "OS" or not whole.size:
        return None  # Text, such as a summary, holds numbers that may be rounded differently.
    precision = 3e-2 if whole.dtype.itemsize == 2 else 1e-3
    split, whole = split.astype(np.complex128), whole.astype(np.complex128)
    scale = np.abs(whole[np.isfinite(whole)]).max(initial=0)
    if np.allclose(split, whole, rtol=0, atol=precision * (scale + 0.01), equal_nan=True):
        return None
    return f"by up to {np.abs(split - whole).max():.3g}, in values of up to {scale:.3g}"


class Comparison:
    def __init__(self) -> None:
        self._steps = self._runs = 0
        self._findings: list[str] = []
        self._notes: dict[str, None] = {}

    @property
    def has_seen_enough(self) -> bool:
        return self._steps >= STEPS or self._runs >= 100 * STEPS or bool(self._findings)

    def run(
        self, replicas: Replicas, kind: Kind, step: Step, plan: Plan, inputs: Inputs, rows: int
    ) -> list[Any]:
        """The script goes on from the whole run."""
        files.protect()
        self._runs += 1
        if plan.hidden_draws:
            line = frames.line_of(plan.hidden_draws[0])
            self._notes[f"{line}: a step is not compared, as it draws in a loop or a cond"] = None
            return replicas.run(plan, inputs, rows)
        self._steps += bool(plan.written) or self._runs > 10 * STEPS
        replicas.load(plan)
        names = sorted(plan.written)
        replicas.gather_slots()
        before = list(map(np.array, replicas.variables.read(names)))
        split = replicas.run(plan, inputs, rows)
        replicas.gather_slots()
        split += replicas.variables.read(names)
        split, inputs = list(map(np.array, split)), {**inputs, **replicas.drawn}
        replicas.variables.assign(names, list(map(np.array, before)))
        results = kind.run_whole(step, inputs)
        after = list(map(np.array, replicas.variables.read(names)))
        replicas.fresh.clear()
        labels = [tensor.name for tensor in kind.fetches] + names
        found = [(label, difference(*pair)) for label, *pair in zip(labels, split, results + after)]
        for place, (label, how) in enumerate(found):
            if how is not None:
                replicas.variables.assign(names, before)
                culprit = _first_to_differ(replicas, kind, step, inputs)
                replicas.variables.assign(names, after)
                replicas.fresh.clear()
                text = f"{kind.record.line}: {label} differs {how}"
                if culprit is None and place >= len(results):
                    note = "No split op does, so it is rounding that the optimizer magnifies"
                    self._notes[f"{kind.record.line}: {label} differs. {note}, or a race"] = None
                else:
                    self._findings.append(
                        f"{text}\n  {culprit or 'No op does when it is run again.'}"
                    )
                break
        return results

    def finish(self, job: Job, records: Sequence[Record]) -> NoReturn:
        failed = [f"{r.line}: {r.refusal}" for r in records if "has failed" in r.refusal]
        findings = self._findings + failed
        whole = [
            f"{r.line}: not split, as {r.refusal}" for r in records if r.refusal and r.runs > 2
        ]
        summary = (
            f"{len(findings) or 'no'} finding{'s' * (len(findings) != 1)} in {self._runs} steps"
        )
        print(
            *findings,
            *self._notes,
            *([] if self._runs else whole),
            f"graphsync --check: {summary} that were split over {job.group.size()} workers",
            sep="\n",
            flush=True,
        )
        files.remove_scratch_folder()
        job.on_exit(0)
        world.finalize()
        exit_now(int(bool(findings)))  # The script's threads may never end.


def _first_to_differ(replicas: Replicas, kind: Kind, step: Step, inputs: Inputs) -> str | None:
    """Fetches every result of a split op both ways. None of them follows an update."""
    late: set[Any] = set()
    tensors = []
    for node in step.order:
        if node.role == roles.WRITE or late.intersection(nodes.sources(node)):
            late.add(node)
        elif not node.context:
            pairs = zip(node.tensors, node.choice.outputs)
            tensors += [t for t, layout in pairs if layout.is_split or layout.is_partial]
    tensors = [tensor for tensor in tensors if tensor.name not in inputs]
    probe = Kind(kind.sess, tensors, [], list(inputs), kind.flags)
    read = probe.read_graph()
    found = None if read is None else probe.plan_for(read, inputs, replicas.size, draws_all=True)
    if read is None or found is None:
        return None
    split = replicas.run(found[0], inputs, found[1])
    for tensor, *pair in zip(tensors, split, probe.run_whole(read, inputs)):
        how = difference(*pair)
        if how is not None:
            op = tensor.op
            return f"The first op to differ is {op.name} ({op.type}, {frames.line_of(op)}): {how}"
    return None
