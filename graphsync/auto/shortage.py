"""Explains why a step does not fit, and what would be enough."""

from __future__ import annotations

import collections
from typing import Sequence

from graphsync.auto.fitting import DoesNotFit
from graphsync.auto.room import Reading
from graphsync.ops import variables
from graphsync.partition.memory import footprint
from graphsync.partition.memory.footprint import Amounts, Footprint
from graphsync.partition.memory.search import Fit
from graphsync.partition.step.nodes import Node
from graphsync.util import byte_sizes, frames
from graphsync.util.byte_sizes import describe

_MARGIN = 1.03  # Another launch of the same script may hold a little more.


def message(
    line: str,
    shortage: DoesNotFit,
    reading: Reading,
    held: Sequence[Node],
    whole_bytes: float,
    reserved: float,
) -> str:
    """`held` are the step's variables. Preparing it would take `reserved` bytes of the host."""
    head = f"graphsync --auto: the step at {line} does not fit in {describe(reading.limit)}"
    sizes = {variable.name: variables.bytes_held_by(variable.op) for variable in held}
    rows: list[tuple[str, float, str]] = [
        ("variables and slots", sum(sizes.values()), _largest(sizes))
    ]
    rest = reading.used - sum(sizes.values())
    if reading.device is footprint.CPU:
        rows.append(("TensorFlow, the script and its data", rest + reserved, ""))
    elif rest > 0:
        rows.append(("other variables", rest, ""))
    if shortage.smallest is None:
        head, needed = f"{head}, and cannot be cut, as {shortage}", whole_bytes
        rows.append(("the step", reading.overhead * needed, ""))
    else:
        fit, amounts = shortage.smallest
        needed, has_rows = fit.usage.device, fit.graph.has_parts
        head += ", even one row at a time" if has_rows else ", even if it computes tensors again"
        where = f"the most at {largest_line(fit, amounts)}"
        rows.append(("one row" if has_rows else "the step", reading.overhead * needed, where))
    width = max(len(name) for name, _, _ in rows)
    table = [
        f"  {name:{width}}  {describe(nbytes):>8}" + (f"  ({note})" if note else "")
        for name, nbytes, note in rows
    ]
    enough = byte_sizes.as_option(_MARGIN * reading.limit_for(needed, reserved))
    return "\n".join([head, *table, f"It needs --memory {enough}, and that much to be free."])


def _largest(sizes: dict[str, int]) -> str:
    """A slot has the name of its variable in front."""
    totals: dict[str, int] = collections.Counter()
    for name, nbytes in sizes.items():
        owner = name.rpartition("/")[0]
        totals[owner if owner in sizes else name] += nbytes
    if not totals:
        return ""
    name = max(totals, key=totals.__getitem__)
    with_slots = " with its slots" if totals[name] > sizes[name] else ""
    return f"the largest: {name}, {describe(totals[name])}{with_slots}"


def largest_line(fit: Fit, amounts: Amounts) -> str:
    """The script's line that makes the largest tensor."""
    sized = Footprint(amounts, fit.workers, fit.parts)
    values = [value for task in fit.graph.tasks for value in task.outputs]
    return frames.line_of(max(values, key=sized.allocated_for).tensor.node.op)
