"""`--auto --check`: compares the first steps, split and whole, and then ends the job."""

from __future__ import annotations

from typing import NoReturn, Sequence

from graphsync.auto.records import Record
from graphsync.check import files
from graphsync.cluster import world
from graphsync.process.exits import exit_now
from graphsync.runtime.job import Job

STEPS = 6


class Check:
    def __init__(self) -> None:
        self._steps = self._runs = 0
        self._has_finding = False

    @property
    def has_seen_enough(self) -> bool:
        return self._steps >= STEPS or self._runs >= 100 * STEPS or self._has_finding

    def note(self, record: Record, was_compared: bool, is_training: bool) -> None:
        """Counts a run. A script may evaluate for long before it trains, or never train at all."""
        self._has_finding |= record.has_fault
        if was_compared:
            self._runs += 1
            if is_training or self._runs > 10 * STEPS:
                self._steps += 1

    def finish(self, job: Job, records: Sequence[Record]) -> NoReturn:
        lines = [f"{record.line}: {record.reason}" for record in records if record.has_fault]
        count = len(lines)
        if not self._runs and not count:
            lines = [
                f"{r.line}: not split, as {r.reason}" for r in records if r.reason and r.runs > 2
            ]
        findings = "1 finding" if count == 1 else f"{count or 'no'} findings"
        summary = (
            f"{findings} in {self._runs} steps that were split over {job.group.size()} workers"
        )
        print(*lines, f"graphsync --check: {summary}", sep="\n", flush=True)
        files.remove_scratch_folder()
        job.on_exit(0)
        world.finalize()
        exit_now(1 if count else 0)  # The script's threads may never end.
