"""The tensors that one segment of a step hands to another, by a fetch and a feed.

What the parts contribute to a collective is fetched as an array. Any other tensor stays in the
Session, and only its handle is fetched: TensorFlow would copy it both ways.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

SAMPLED_ELEMENTS = 2048


class Slot(NamedTuple):
    """Where a worker keeps an array, or one for each part."""

    value: int
    place: int = 0


class Read(NamedTuple):
    slot: Slot
    placeholder: str
    reduction: str  # How the arrays of all parts are combined. If empty, one part's is taken.
    is_last: bool
    is_on_chief: bool


class Keep(NamedTuple):
    slot: Slot
    tensor: str
    is_on_chief: bool
    compared_as: str = ""  # The reduction that makes it the same for any number of parts.
    is_sample: bool = False  # It has some elements of a term, and only the comparison reads it.


class Crossing(NamedTuple):
    """The values that go into one segment from earlier ones, and out of it to later ones."""

    is_first: str  # The placeholder that is told whether this part is the first of its pass.
    reads: Sequence[Read]
    keeps: Sequence[Keep]
    is_per_part: bool

    @property
    def placeholders(self) -> list[str]:
        return [self.is_first, *(read.placeholder for read in self.reads)]

    def on(self, is_chief: bool) -> Crossing:
        """The crossing as the chief or an executor has it."""
        if is_chief:
            return self
        reads = [each for each in self.reads if not each.is_on_chief]
        keeps = [each for each in self.keeps if not each.is_on_chief]
        return self._replace(reads=reads, keeps=keeps)
