"""Explains why a step does not fit, and what would be enough."""

from __future__ import annotations

import collections
import math
from typing import Sequence

from graphsync.auto import large_variables
from graphsync.auto.fitting import DoesNotFit
from graphsync.auto.room import Reading
from graphsync.compat import Graph, Operation
from graphsync.ops import variables
from graphsync.partition.memory import footprint
from graphsync.partition.memory.footprint import Amounts, Footprint
from graphsync.partition.memory.search import Fit
from graphsync.partition.step.nodes import Node
from graphsync.util import byte_sizes, frames
from graphsync.util.byte_sizes import describe

MARGIN = 1.03  # Another launch of the same script may hold a little more.


def message(
    line: str,
    shortage: DoesNotFit,
    reading: Reading,
    held: Sequence[Node],
    whole_bytes: float,
    reserved: float,
    absent: float,
) -> str:
    """The message for a step that does not fit.

    `held` are the step's variables, of which other workers have the `absent` bytes.
    Preparing the step would take `reserved` bytes of the host.
    """
    head = f"graphsync --auto: the step at {line} does not fit in {describe(reading.limit)}"
    sizes = {variable.name: variables.bytes_held_by(variable.op) for variable in held}
    rows: list[tuple[str, float, str]] = [
        ("variables and slots", sum(sizes.values()) - absent, _largest(sizes))
    ]
    rest = reading.used - rows[0][1]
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
    enough = byte_sizes.as_option(MARGIN * reading.limit_for(needed, reserved))
    return "\n".join(
        [head, *_table(rows), f"It needs --memory {enough}, and that much to be free."]
    )


def of_variables(held: Sequence[Operation], graph: Graph, reading: Reading, workers: int) -> str:
    """The message for variables that do not fit even before any step."""
    sizes = {op.name: variables.bytes_held_by(op) for op in held}
    room, on = reading.limit - reading.used, f" on each of {workers} workers" if workers > 1 else ""
    rows = [
        ("variables and slots", sum(sizes.values()) / workers, _largest(sizes)),
        ("the rest of the process", reading.used, ""),
    ]
    needed = large_variables.room_for(held, graph, workers)
    advice = f"They need --memory {byte_sizes.as_option(MARGIN * (reading.used + needed))}"
    if room > 0:
        advice += f", or {math.ceil(needed * workers / room)} workers"
    head = f"graphsync --auto: the variables do not fit in {describe(reading.limit)}{on}"
    return "\n".join([head, *_table(rows), advice + ". `graphsync plan` tells what a step needs."])


def of_whole_variables(line: str, reason: str, held: Sequence[Operation], reading: Reading) -> str:
    """The message for a run that cannot use the shares of these variables."""
    sizes = {op.name: variables.bytes_held_by(op) for op in held}
    enough = byte_sizes.as_option(MARGIN * (reading.used + 2 * sum(sizes.values())))
    return (
        f"graphsync --auto: the run at {line} does not fit in {describe(reading.limit)}, "
        f"as {reason}\n"
        f"  it needs {describe(sum(sizes.values()))} of variables whole  ({_largest(sizes)})\n"
        f"It needs --memory {enough}, and that much to be free."
    )


def _table(rows: Sequence[tuple[str, float, str]]) -> list[str]:
    width = max(len(name) for name, _, _ in rows)
    lines = [f"  {name:{width}}  {describe(nbytes):>8}" for name, nbytes, _ in rows]
    return [f"{line}  ({note})" if note else line for line, (_, _, note) in zip(lines, rows)]


def _largest(sizes: dict[str, int]) -> str:
    """Names the largest variable with its slots, which have the variable's name in front."""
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
