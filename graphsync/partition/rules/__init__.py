"""For each type of op: which of its axes can be split, and what becomes of them.

An op with no rule gets whole inputs and runs on every worker, which is slow and always right.
"""

from graphsync.partition.rules import elementwise, indexing, networks, products, reductions, shapes
from graphsync.partition.rules.table import MERGING_RULES, RULES, Axes, Sizes, axes_of

__all__ = ["MERGING_RULES", "RULES", "Axes", "Sizes", "axes_of"]
FAMILIES = (elementwise, indexing, networks, products, reductions, shapes)
