"""The few lines that the chief prints at the end."""

from __future__ import annotations

import sys
from typing import Iterator, Sequence

from graphsync.auto.policy import SHORTEST_SECS
from graphsync.auto.records import Record, Refusal
from graphsync.util.byte_sizes import describe

_NOTABLE_SHARE, _MOST_KINDS = 0.1, 5


def lines(records: Sequence[Record], size: int, between_secs: float) -> Iterator[str]:
    """The report's lines on what was split."""
    total = sum(record.secs for record in records)
    too_large = [record for record in records if record.fitted or record.was_refused]
    records = [r for r in records if r.split_runs or r.has_fault or r not in too_large]
    notable = [r for r in records if r.split_runs or r.secs > _NOTABLE_SHARE * total]
    notable = [r for r in notable if r.refusal is not Refusal.NO_MODEL and not r.has_fault]
    notable = sorted(notable, key=lambda record: -record.secs)[:_MOST_KINDS]
    notable += [record for record in records if record.has_fault]
    for record in notable:
        yield f"{record.line}: {_outcome(record, size)}"
        causes = list(record.obstacles) if record.split_runs else []
        if record.input_secs > _NOTABLE_SHARE * record.split_secs:
            share = record.input_secs / record.split_secs
            causes.append(f"the input pipeline takes {share:.0%} of a step")
        if causes:
            yield f"  held back: {'; '.join(causes)}"
    if between_secs > _NOTABLE_SHARE * (total + between_secs):
        share = between_secs / (total + between_secs)
        yield f"  held back: Python between the steps takes {share:.0%} of the time"
    if not (notable or too_large):
        yield "the script has repeated no Session.run on a batch, so the chief has run it alone"


def _outcome(record: Record, size: int) -> str:
    gain, usual = record.policy.gain, record.policy.whole_secs
    if record.refusal is not None and record.split_runs:
        return (
            f"after {record.split_runs} split runs the chief has run it alone, as {record.reason}"
        )
    if not record.split_runs:
        if record.reason:
            return f"the chief has run it alone, as {record.reason}"
        if usual and usual < SHORTEST_SECS:
            return f"the chief has run it alone, as {usual * 1000:.2g} ms is too short to split"
        return "the chief has run it alone, as it has not run for long enough to pay for a plan"
    text = (
        f"{record.split_runs} of {record.runs} runs were split over {size} workers, "
        f"{record.share:.0%} of the work in each"
    )
    if record.is_sharded:
        text += ", with the update sharded"
    if gain is not None:
        text += f", at {gain:.2f} times the chief's speed alone"
        text += "" if record.policy.is_splitting else ", which does not pay"
    return text


def memory_lines(records: Sequence[Record], limit: int | None) -> Iterator[str]:
    """The report's lines on what was done to fit."""
    within = "the memory at hand" if limit is None else describe(limit)
    for record in records:
        if record.fitted:
            count = sum(record.fitted.values())
            yield f"{record.line}: to fit in {within}, {count} of {record.runs} runs {_way(record)}"
            if record.allocation_failures:
                failures = _counted(record.allocation_failures, "failed allocation")
                yield f"  after {failures}, which cost no batch"
            if not record.split_runs:
                yield from (f"  {obstacle}" for obstacle in record.obstacles)
        if record.peak_bytes:
            yield (
                f"{record.line}: a run has needed more than was estimated, and the process has "
                f"reached {describe(record.peak_bytes)}. Later runs were given less"
            )
        if record.unestimated and limit is not None:
            yield f"{record.line}: it was not held to {within}, as {record.unestimated}"


def _way(record: Record) -> str:
    usual = max(record.fitted, key=record.fitted.__getitem__)
    fewest, most = (choose(each.parts for each in record.fitted) for choose in (min, max))
    found = []
    if usual.workers > 1:
        found.append(f"were split over {usual.workers} workers")
    if record.split_variables:
        found.append(f"had {_counted(record.split_variables, 'variable')} in shares")
    if most > 1:
        parts = f"{most} parts" if fewest == most else f"{fewest} to {most} parts"
        found.append(f"took their rows in {parts} and {_counted(max(1, usual.passes), 'pass')}")
    if usual.repeated_share >= 0.005:
        found.append(f"did {usual.repeated_share:.0%} of their work again")
    return ", and ".join(found) or "ran their ops in a fixed order"


def _counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}es" if noun.endswith("s") else f"{count} {noun}s"


def show(records: Sequence[Record], size: int, between_secs: float, limit: int | None) -> None:
    found = list(memory_lines(records, limit))
    if size > 1:
        found += lines(records, size, between_secs)
    else:
        found += [f"{record.line}: {record.reason}" for record in records if record.has_fault]
    for line in found:
        print(f"graphsync --auto: {line}", file=sys.stderr, flush=True)
