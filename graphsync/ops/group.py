"""Makes a group of some of the workers."""

from __future__ import annotations

from typing import Iterable

from graphsync.engine import reports
from graphsync.ops.allgather import gather_objects
from graphsync.runtime import api, startup
from graphsync.runtime.group import Group
from graphsync.util.checks import check_whole
from graphsync.util.errors import MismatchError


def group(ranks: Iterable[int]) -> Group:
    """A group of workers, for the `group=` of a collective or an optimizer.

    Every worker calls it, with the same ranks in any order. Groups may overlap, and those that do
    not never wait for each other. The same ranks give the same group again.

    Example:
        evens = gs.group(range(0, gs.size(), 2))
        if evens.included():
            assert gs.allreduce(1, "sum", group=evens) == evens.size()
    """
    job = api.current()
    everyone, wanted, problem = job.group, None, None
    try:
        wanted = tuple(sorted(check_whole("a rank", r, 0, everyone.size() - 1) for r in ranks))
        if not wanted or len(set(wanted)) < len(wanted):
            raise ValueError(f"a group needs one rank or more, each once: got {list(wanted)}")
    except (TypeError, ValueError) as error:  # The other workers must hear of it.
        problem = error
    views = gather_objects(everyone, str(problem or list(wanted or ())), "group")
    if len(set(views)) > 1:
        raise MismatchError(
            f"workers disagree on the ranks of a group\n{reports.sides(views)}\n"
            "Every worker must call group() with the same ranks, those outside it too. For several "
            "groups, have every worker make all of them."
        )
    if problem is not None or wanted is None:
        raise problem or ValueError()
    if len(wanted) == everyone.size():
        return everyone
    return everyone.job_wide.subgroups.get(wanted) or startup.add_group(
        job, wanted, lambda value: gather_objects(everyone, value, "group")
    )
