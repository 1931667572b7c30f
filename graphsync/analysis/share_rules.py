"""Which ops of an update can work on a worker's share of a variable, without the other shares.

`shard=True` and `--auto` both go by these rules. The first then builds ops in the script's graph,
in training/sharding.py; the second plans nodes outside it, in partition/sharding.py.
"""

from __future__ import annotations

from typing import Optional, Sequence

from graphsync.analysis import op_types
from graphsync.compat import tf

# The lengths of a tensor's axes, or None if even its rank is open.
Dims = Optional[Sequence[object]]

# A share of their result follows from the same share of each input.
ELEMENTWISE = op_types.ELEMENTWISE | {"Select"}
# The ops that reduce all of a tensor to one number, and how the workers' results are combined.
REDUCTIONS = {"L2Loss": "sum", "Sum": "sum", "Max": "max", "Min": "min", "All": "min", "Any": "max"}
# An optimizer's kernels and plain assignments, which change every element of a variable.
DENSE_WRITES = op_types.UPDATES | op_types.ASSIGNMENTS


def is_single(dims: Dims) -> bool:
    """Whether a tensor is proven to have one element. Each worker then needs all of it."""
    return dims is not None and all(length == 1 for length in dims)


def inputs_in_shares(inputs: Sequence[Dims], shape: Sequence[int]) -> list[bool] | None:
    """For an elementwise op whose result has that shape: whether it takes a share of each input.

    None if it cannot work on shares, as it broadcasts an input that has several elements.
    """
    found = []
    for dims in inputs:
        if dims is not None and tuple(dims) == tuple(shape):
            found.append(True)
        elif is_single(dims):
            found.append(False)
        else:
            return None
    return found


def dtype_to_send(dtype: tf.DType) -> tf.DType:
    """The dtype in which a worker's result of one of the `REDUCTIONS` goes to the others."""
    return tf.int32 if dtype == tf.bool else dtype
