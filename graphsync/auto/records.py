"""What is known of a kind of step, for the report. It outlives the Session."""

from __future__ import annotations

import collections
import enum
from typing import NamedTuple

from graphsync.auto.policy import Policy
from graphsync.partition.cost import Cost
from graphsync.util import frames


class Refusal(enum.Enum):
    NO_MODEL = "there is nothing worth splitting"
    UNSPLITTABLE = "the planner knows that it cannot split the step"
    FAILS = "the step fails when split, and not when whole"
    DIFFERS = "the step gives other numbers when split"
    BUG = "the planner has failed"


class Fitted(NamedTuple):
    """How a run was made to fit in memory."""

    workers: int
    parts: int
    passes: int
    repeated_share: float  # The work that is done again, as a share of the step's own.


def describe_obstacles(cost: Cost) -> list[str]:
    """The two obstacles that cost the most, each with the script's line."""
    found = [
        f"{cause.value.format(node.op.type)} ({frames.line_of(node.op)})"
        for cause, node in cost.obstacles[:20]
    ]
    return list(dict.fromkeys(found))[:2]


class Record:
    def __init__(self, policy: Policy) -> None:
        self.line, self.policy = frames.here(), policy
        self.runs = self.split_runs = self.compared_runs = 0
        self.secs = self.input_secs = self.split_secs = 0.0
        self.share = self.product_share = 0.0  # See `Cost`.
        self.is_sharded = False
        self.refusal: Refusal | None = None  # It is never split again.
        self.reason = ""  # Why it was last run whole, though splitting was wanted.
        self.obstacles: list[str] = []
        self.fitted: dict[Fitted, int] = collections.Counter()  # With the number of such runs.
        self.split_variables = 0  # Those of its own that do not fit on each worker.
        self.allocation_failures = 0
        self.was_refused = False  # A run has not been made, as it could not fit.
        self.unestimated = ""  # Why its memory is not known.
        self.peak_bytes = 0  # Of the process, if a run has taken it past the limit.

    def note_obstacle(self, text: str) -> None:
        if text not in self.obstacles:
            self.obstacles.append(text)

    def note_cost(self, cost: Cost) -> None:
        self.share, self.product_share = cost.share, cost.product_share
        self.obstacles = describe_obstacles(cost)

    @property
    def is_notable(self) -> bool:
        """Whether the report has something to say of it, even if it has run only once."""
        return bool(
            self.split_runs or self.fitted or self.peak_bytes or self.was_refused or self.has_fault
        )

    @property
    def has_fault(self) -> bool:
        """Whether graphsync has got it wrong, and has fallen back on the script's own graph."""
        return self.refusal in (Refusal.FAILS, Refusal.DIFFERS, Refusal.BUG)
