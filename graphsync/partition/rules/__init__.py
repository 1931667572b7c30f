"""For each type of op: how the axes of its inputs and outputs relate.

An op with no rule gets whole inputs and runs on every worker, which is slow and always right.
"""

from graphsync.partition.rules import (
    cells,
    composites,
    draws,
    elementwise,
    images,
    indexing,
    losses,
    matrices,
    reductions,
    segments,
    shapes,
    slices,
)
from graphsync.partition.rules.draws import KEEP_NO_STATE, draws_numbers
from graphsync.partition.rules.table import RULES, factors_of

__all__ = ["KEEP_NO_STATE", "RULES", "draws_numbers", "factors_of"]
FAMILIES = (
    cells,
    composites,
    draws,
    elementwise,
    images,
    indexing,
    losses,
    matrices,
    reductions,
    segments,
    shapes,
    slices,
)
