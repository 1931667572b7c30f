"""The options of the gradient sync."""

from __future__ import annotations

from typing import Any, NamedTuple

from graphsync.compat import tf
from graphsync.runtime import api
from graphsync.runtime.group import Group
from graphsync.util.checks import check_choice, check_name, check_whole

_COMPRESSION = {None: None, "fp16": tf.float16, "bf16": tf.bfloat16}
_NO_KEYWORDS = ("sums_repeats", "averages_statistics")


class Options(NamedTuple):
    """The keywords of `DistributedOptimizer` and of `reduce_gradients`."""

    op: str = "mean"
    compression: str | None = None
    sparse_as_dense: bool = False
    weight: Any = None
    accumulate: int = 1
    group: Group | None = None
    name: str | None = None
    shard: bool = False
    # These are no keywords.
    sums_repeats: bool = False  # See `GradientSync.summing_repeats` in sync.py.
    averages_statistics: bool = True  # See statistics.py.

    def check(self) -> None:
        if self.weight is not None and self.op != "mean":
            raise ValueError('weight= makes a weighted mean, and so cannot go with op="sum"')
        check_choice("op", self.op, ("mean", "sum"))
        check_choice("compression", self.compression, list(_COMPRESSION))
        check_whole("accumulate", self.accumulate, 1)
        if self.shard not in (False, True):
            raise TypeError(f"shard must be True or False, not {self.shard!r}")
        check_name(self.name)
        if self.group is not None:
            api.group_of(self.group)

    def wire_dtype(self, dtype: tf.DType) -> tf.DType:
        """The dtype in which gradients of this dtype are sent."""
        wide = dtype.base_dtype in (tf.float32, tf.float64)
        return _COMPRESSION[self.compression] if wide and self.compression else dtype.base_dtype


def options_of(function: str, op: str, given: dict[str, Any], *lacks: str) -> Options:
    """The Options for the keywords that a public `function` was given, which `lacks` some."""
    unknown = set(given) - (set(Options._fields) - {*lacks, *_NO_KEYWORDS})
    if unknown:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    return Options(op, **given)
