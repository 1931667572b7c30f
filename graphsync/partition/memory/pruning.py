"""Leaves out the tasks and the control edges that make no difference to a step's results.

An optimizer has each op's gradients wait for one another, even for those that nothing reads. The
gradient of a masked mean would so wait for the loss itself, and that costs a pass over the rows.
"""

from __future__ import annotations

from typing import Sequence

from graphsync.partition.memory import tasks as tasks_module
from graphsync.partition.memory.tasks import Contribute, Task, TaskGraph
from graphsync.partition.step import nodes, roles
from graphsync.partition.step.nodes import Node, Unsplittable
from graphsync.partition.step.roles import Role
from graphsync.partition.step.step import Step


def prune(graph: TaskGraph) -> TaskGraph:
    """The graph without what makes no difference.

    It changes the tasks, and marks those per part.
    """
    step = graph.plan.program.step
    _wait_only_for_state(graph.tasks, step)
    asked_for = nodes.reachable(step.targets, lambda n: n.controls if n.type == "NoOp" else ())
    for task in graph.tasks:
        task.is_required = task.node is None or any(map(_must_run, task.nodes))
        if not (task.is_free or asked_for.isdisjoint(task.nodes) or task.op_type == "NoOp"):
            task.is_required = True
    live = _needed_by([task for task in graph.tasks if task.is_required])
    for task in graph.tasks:  # A seeded draw moves its stream, whether its numbers are used or not.
        task.is_required |= task not in live and any(map(roles.is_seeded, task.nodes))
    live = _needed_by([task for task in graph.tasks if task.is_required])
    kept = [task for task in graph.tasks if task in live]
    for task in kept:
        task.is_required |= task.runs_once
        task.after = [each for each in task.after if each in live]
        for value in task.outputs:
            value.readers = [reader for reader in value.readers if reader in live]
    _mark_per_part(kept)
    return TaskGraph(graph.plan, kept, any(task.is_per_part for task in kept))


def _must_run(node: Node) -> bool:
    if node.role in (Role.WRITE, Role.EFFECT):
        return True
    return node.type in roles.ONLY_TALK or node.type.startswith("CheckNumerics")


def _has_state(task: Task) -> bool:
    """Whether its place among other such tasks can be seen."""
    if not task.runs_once and not task.is_loop:
        return False
    return any(_must_run(n) or (n.role is Role.ON_CHIEF and roles.has_state(n)) for n in task.nodes)


def _needed_by(starts: Sequence[Task]) -> set[Task]:
    found, stack = set(starts), list(starts)
    while stack:
        fresh = {value.producer for value in stack.pop().inputs} - found
        found |= fresh
        stack += fresh
    return found


def _wait_only_for_state(tasks: Sequence[Task], step: Step) -> None:
    """Replaces the control edges by those that matter.

    The uses of a variable keep their order, and so do all tasks with state.
    Any other task waits only for those with state that its control inputs stand for, such as an
    assertion. If that fails, the script then gets its error and not the task's.
    """
    task_of = {node: task for task in tasks for node in task.nodes}
    nearest: dict[Task, frozenset[Task]] = {}  # The last tasks with state on the ways to each.
    stands_for: dict[Task, set[Task]] = {}
    for task in tasks:
        before = _union([nearest[source] for source in task.sources])
        awaited = {each for source in task.after for each in stands_for.get(source, ())}
        if _has_state(task):
            awaited |= before
            nearest[task], stands_for[task] = frozenset([task]), {task}
        else:
            nearest[task] = before
            if task.is_alias or task.op_type in ("NoOp", *nodes.MERGES):
                passed = [stands_for.get(value.producer, ()) for value in task.inputs]
                stands_for[task] = awaited.union(*passed)
        uses = [task_of.get(each) for node in task.nodes for each in step.after.get(node, ())]
        awaited.update(each for each in uses if each is not None and each is not task)
        task.after = sorted(awaited, key=lambda each: each.number)


def _union(sets: Sequence[frozenset[Task]]) -> frozenset[Task]:
    """The union of the sets. Most tasks add nothing, and share the set of a source."""
    largest = max(sets, key=len, default=frozenset())
    return (
        largest
        if all(each is largest or each <= largest for each in sets)
        else largest.union(*sets)
    )


def _mark_per_part(tasks: Sequence[Task]) -> None:
    """Marks the split tasks as run for each part, and all that lies between two of them."""
    split = {t for t in tasks if not t.is_late and any(map(tasks_module.is_split, t.work))}
    follows = set(split)
    for task in tasks:
        if not task.runs_once and not follows.isdisjoint(task.sources):
            follows.add(task)
    for task in split:
        task.is_per_part = True
        if task.runs_once and not isinstance(task.work[0], Contribute):
            raise Unsplittable("it changes state in the middle of its rows", task.node)
    for task in reversed(tasks):
        if task.is_per_part:
            for source in follows.intersection(task.sources):
                source.is_per_part = True
