"""The few lines that the chief prints at the end."""

from __future__ import annotations

import sys
from typing import Iterator, Sequence

from graphsync.auto.policy import SHORTEST_SECS
from graphsync.auto.records import Record, Refusal

_NOTABLE_SHARE, _MOST_KINDS = 0.1, 5


def lines(records: Sequence[Record], size: int, between_secs: float) -> Iterator[str]:
    total = sum(record.secs for record in records)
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
    if not notable:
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


def show(records: Sequence[Record], size: int, between_secs: float) -> None:
    for line in lines(records, size, between_secs):
        print(f"graphsync --auto: {line}", file=sys.stderr, flush=True)
