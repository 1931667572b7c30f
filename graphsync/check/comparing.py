"""What the workers compare."""

from __future__ import annotations

import collections
import re
from typing import Any, Sequence

from graphsync.analysis import ancestry, provenance
from graphsync.check import own_work, runs
from graphsync.compat import BaseSession, Graph, Variable, tf
from graphsync.ops import variables
from graphsync.training import drift

_AVERAGE = re.compile(r"(?i)moving|running|ExponentialMovingAverage|(^|[/_])(ema|pop)([/_]|$)")
SHARD_FIX = (
    "Give each worker its own part of the data. After `import graphsync as gs; gs.init()`, add\n"
    "  dataset = dataset.shard(gs.size(), gs.rank())    # for tf.data, before shuffle and batch\n"
    "  rows = rows[gs.rank() :: gs.size()]              # for arrays, or a list of files\n"
    "If it draws its batches at random, give that draw alone a seed for each worker: the split "
    "into training and test data must stay the same on all."
)


def trained(graph: Graph) -> list[Variable]:
    """The variables that must be equal on all workers.

    Old code often leaves its moving averages trainable. They may differ between workers.
    """
    reductions = provenance.reductions_by_op(graph).values()
    reduced, found = {id(variable) for each in reductions for variable in each.variables}, []
    for variable in variables.listed(graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)):
        writers = filter(ancestry.is_write, variable.op.outputs[0].consumers())
        is_average = any("AssignMovingAvg" in writer.name for writer in writers)
        is_average |= bool(_AVERAGE.search(variables.name_of(variable)))
        if drift.is_compared(variable) and (id(variable) in reduced or not is_average):
            found.append(variable)
    return found


def checksums(sess: BaseSession) -> drift.Checksums:
    with own_work.inside():
        chosen = trained(sess.graph)
        missing = set(map(id, variables.uninitialized(sess, chosen)))
        return drift.checksums(sess, [v for v in chosen if id(v) not in missing])


def differing(tables: Sequence[drift.Checksums]) -> list[str]:
    return [name for name, _ in drift.differing(tables).values()]


def sample(run: runs.Run) -> tuple[Any, ...]:
    return run.gradients, run.inputs


def have_the_same_data(workers: Sequence[Sequence[tuple[Any, ...]]]) -> bool:
    """Whether the workers read the same data, by each one's samples of its first steps.

    With dropout the gradients differ all the same, so the inputs that change are compared too.
    """
    steps = list(zip(*workers))
    gradients = [{own for own, _ in step} for step in steps]
    told = [each for each in gradients if None not in each]
    if told and all(len(each) == 1 for each in told):
        return True
    values = collections.defaultdict(set)
    is_shared: dict[str, bool] = collections.defaultdict(lambda: True)
    for step in steps:
        for name, value in step[0][1].items():
            values[name].add(value)
            is_shared[name] &= all(inputs.get(name) == value for _, inputs in step)
    changing = [name for name in values if len(values[name]) > 1]
    return bool(changing) and all(is_shared[name] for name in changing)
