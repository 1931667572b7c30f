"""Puts each task into a stage. Odd stages are passes over the parts, and even ones run once.

What needs the result of a collective has to wait until all parts have contributed to it, and so
lies in a later pass.
"""

from __future__ import annotations

from typing import Collection, Iterable, Sequence

from graphsync.analysis import op_types
from graphsync.partition.memory.tasks import Contribute, Task, TaskGraph
from graphsync.partition.step import roles
from graphsync.partition.step.nodes import Unsplittable
from graphsync.partition.step.roles import Role


def is_pass(stage: int) -> bool:
    return stage % 2 == 1


def stages_of(graph: TaskGraph) -> list[list[Task]]:
    """The tasks of each stage, in an order that frees memory early. The last stage runs once."""
    tasks = graph.tasks
    earliest: dict[Task, int] = {}
    for task in tasks:
        earliest[task] = _first_stage_after(task, earliest)
    last = max(earliest.values())
    if is_pass(last):
        last += 1
    latest = _as_late_as_allowed(tasks, dict.fromkeys(tasks, last))
    chosen = _as_late_as_allowed(tasks, _with_results_taken_early(tasks, latest))
    stages: list[list[Task]] = [[] for _ in range(last + 1)]
    for task in tasks:
        if task.is_late and chosen[task] < last:
            raise Unsplittable("its rows wait for its own update", task.node)
        stages[chosen[task]].append(task)
    return list(map(_in_order, stages))


def _first_stage_after(task: Task, stages: dict[Task, int]) -> int:
    stage = max([stages[source] for source in task.sources], default=0)
    return stage if is_pass(stage) == task.is_per_part else stage + 1


def _as_late_as_allowed(tasks: Sequence[Task], bounds: dict[Task, int]) -> dict[Task, int]:
    """Each task's last possible stage, up to its bound.

    Work that is put off needs nothing kept. So a masked mean's first pass sums only the mask.
    """
    stages = dict(bounds)
    for task in reversed(tasks):
        if is_pass(stages[task]) != task.is_per_part:
            stages[task] -= 1
        for source in task.sources:
            stages[source] = min(stages[source], stages[task])
    return stages


def _with_results_taken_early(tasks: Sequence[Task], latest: dict[Task, int]) -> dict[Task, int]:
    """Bounds under which a weight's gradient, or a shape, is taken in the pass with its inputs."""
    ends: dict[Task, Task | None] = {}  # The only contribution that each task leads to, if any.
    for task in reversed(tasks):
        found = {ends[reader] for value in task.outputs for reader in value.readers}
        if isinstance(task.work[0], Contribute):
            ends[task] = task
        else:
            ends[task] = found.pop() if len(found) == 1 and task.is_per_part else None
    possible: dict[Task, int] = {}
    bounds = dict(latest)
    for task in tasks:
        is_result = ends[task] is task or _reads_a_shape(task)
        is_shared = task.is_per_part and bool(task.outputs) and ends[task] is None
        if is_shared and not (is_result or task.is_free):
            possible[task] = latest[task]
        else:
            possible[task] = _first_stage_after(task, possible)
        if is_result:
            bounds[task] = possible[task]
    return bounds


def _reads_a_shape(task: Task) -> bool:
    return task.is_per_part and task.op_type in roles.READ_THE_SHAPE


def _in_order(stage: Sequence[Task]) -> list[Task]:
    """Orders a stage as the script has built it, but puts light work off until it is needed.

    So an optimizer that is made of ops takes one variable at a time.
    """
    members = set(stage)

    def place(task: Task) -> tuple[bool, int]:
        if _reads_a_shape(task):  # Its tensor is not kept waiting for it.
            return False, max(source.number for source in task.sources)
        return task.is_late, task.number

    def is_result(task: Task) -> bool:
        readers = [reader for value in task.outputs for reader in value.readers]
        if task.is_required or not members.issuperset(readers):
            return True
        is_light = task.is_alias or task.op_type in op_types.ELEMENTWISE
        is_drawn = task.node is not None and task.node.role is Role.DRAW
        return not (is_light or is_drawn or task.op_type == "ReadVariableOp")

    results = [task for task in stage if is_result(task) and not task.is_free]
    return depth_first([*sorted(results, key=place), *stage], members)


def depth_first(results: Iterable[Task], among: Collection[Task]) -> list[Task]:
    """The `results` in turn, each after such of its sources as are `among` these tasks."""
    order: list[Task] = []
    seen: set[Task] = set()
    for result in results:
        stack = [(result, False)]
        while stack:
            task, is_ready = stack.pop()
            if is_ready:
                order.append(task)
            elif task not in seen:
                seen.add(task)
                stack.append((task, True))
                sources = [each for each in task.sources if each in among and each not in seen]
                sources.sort(key=lambda each: each.number)
                stack += [(source, False) for source in sources]
    return order
