"""The porting mistakes that `--check` knows, from what each worker has noted."""

from __future__ import annotations

import os
from typing import Any, Iterator, Sequence

import graphsync as gs
from graphsync.analysis import provenance
from graphsync.check import comparing, runs
from graphsync.cluster import gpus
from graphsync.compat import BaseSession
from graphsync.engine import reports
from graphsync.ops import variables
from graphsync.ops.lowering.graph_state import state_of
from graphsync.runtime import api
from graphsync.training import graph_checks
from graphsync.util.frames import here, line_of


class Facts:
    """What one worker has observed of the script."""

    def __init__(self) -> None:
        self.start_line = self.step_line = ""
        self.weights: list[dict[Any, Any]] = []  # Checksums: before the first step, and after each.
        self.samples: list[Any] = []
        self.variable_lines: dict[str, str] = {}
        self.never: dict[str, str] = {}  # By the variable's name, the line of its update.
        self.twice: set[str] = set()
        self.may_differ = self.is_eager = False
        self.gpu_obstacle: tuple[str, str] | None = None
        self.checkpoints: dict[str, str] = {}

    def note_graph(self, run: runs.Run) -> None:
        graph = run.sess.graph
        self.variable_lines.update(
            (variables.name_of(v), line_of(v.op)) for v in comparing.trained(graph)
        )
        # Copies of a ps's variables, and groups that train apart, differ by design.
        self.may_differ |= any(variables.is_on_ps(v) for v, *_ in run.plan.updates)
        self.may_differ |= any(group is not group.job_group for group in state_of(graph).parts)
        for op, variable in graph_checks.unaveraged(run.plan.updates).items():
            self.never[variables.name_of(variable)] = line_of(op)
        for reduction in {each for *_, found in run.plan.updates for each in found.reductions}:
            if any(map(_is_reduced_gradient, provenance.of(reduction.given))):
                self.twice.update(
                    op.label.rpartition("(")[2].rstrip(")") for op in reduction.ops[:1]
                )

    def note_gpus(self, sess: BaseSession) -> None:
        if not gs.is_initialized() or gs.size() == 1:
            return
        if any(device.device_type == "GPU" for device in sess.list_devices()):
            why = api.current().group.connection.nccl_obstacle
            self.gpu_obstacle = (here(), why) if why else None


def _is_reduced_gradient(found: provenance.Provenance) -> bool:
    return found.kind == provenance.REDUCED and any(map(runs.takes_gradients, found.reductions))


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _find(workers: Sequence[Facts]) -> Iterator[tuple[str, str, str]]:
    """Yields, for each mistake, its line, what it is, and the fix."""
    training = [facts for facts in workers if facts.samples]
    if len(training) > 1:
        yield from _in_training(training)
    paths = {
        os.path.abspath(path): line for facts in workers for path, line in facts.checkpoints.items()
    }
    for path, line in paths.items():
        writers = [
            r for r, facts in enumerate(workers) if path in map(os.path.abspath, facts.checkpoints)
        ]
        if len(writers) > 1:
            who = reports.name_workers(writers)
            yield (
                line,
                f"several workers write one checkpoint: {who} save {path}",
                "Save under `if gs.is_chief():`, and give a checkpoint_dir or model_dir to the "
                "chief alone.",
            )
            break
    obstacles = [facts.gpu_obstacle for facts in workers if facts.gpu_obstacle]
    if obstacles:
        line, why = obstacles[0]
        cause, _, fix = why.partition(". ")
        is_shared = gpus.SHARING_FIX in why
        what = "two workers use one GPU" if is_shared else "GPU gradients go through the host"
        yield (
            line,
            f"{what}: {cause}",
            fix or 'Call init(backend="auto"), and run `graphsync doctor`.',
        )


def _in_training(workers: Sequence[Facts]) -> Iterator[tuple[str, str, str]]:
    first, history = workers[0], list(zip(*(facts.weights for facts in workers)))
    at_start, at_end = comparing.differing(history[0]), comparing.differing(history[-1])
    # A Keras script broadcasts its weights only after the first step.
    at_start = [name for name in at_start if name in at_end and not first.may_differ]
    if at_start:
        yield (
            first.start_line or first.step_line,
            f"the workers start from different weights: {_some(at_start)}",
            "Call gs.initialize(sess) in place of the initializer, or add gs.InitBarrierHook(); "
            "with Horovod's names, broadcast the variables.",
        )
    if first.never:
        yield (
            next(iter(first.never.values())),
            f"gradients are never reduced: that of {_some(list(first.never))}",
            "Wrap the optimizer in gs.DistributedOptimizer, or pass the gradients through "
            "gs.reduce_gradients.",
        )
    for line in sorted(first.twice):
        yield (
            line,
            "gradients are reduced twice",
            "They have been reduced above: leave one of the two out.",
        )
    if comparing.have_the_same_data([facts.samples for facts in workers]):
        yield first.step_line, "every worker gets the same batches", comparing.SHARD_FIX
    drifting = [name for name in at_end if name not in [*at_start, *first.never]]
    if drifting and not first.may_differ:
        yield (
            first.variable_lines.get(drifting[0], first.step_line),
            f"variables drift apart: {_some(drifting)}, by step {len(history) - 1}",
            "Pass the gradients through gs.reduce_gradients, or use DistributedGradientTape."
            if first.is_eager
            else "Change it only with values that are the same on all workers, such as reduced "
            "gradients; or if it may differ, pass it to gs.allow_drift.",
        )


def report(workers: Sequence[Facts]) -> int:
    """Prints the findings, and returns the exit status."""
    found, steps = list(_find(workers)), max(len(facts.samples) for facts in workers)
    lines = [f"{line}: {what}\n  Fix: {fix}" for line, what, fix in found]
    noun = "finding" if len(found) == 1 else "findings"
    summary = f"{len(found) or 'no'} {noun} in {steps} steps"
    summary += f" on {len(workers)} worker(s)"
    if not steps or len(workers) == 1:
        summary += ". It needs training steps, on two workers or more, to find much"
    print(*lines, f"graphsync --check: {summary}", sep="\n", flush=True)
    return 1 if found else 0
