"""The options of --auto, as the command line hands them to each worker."""

from __future__ import annotations

import json
from typing import NamedTuple


class Question(NamedTuple):
    """What `graphsync plan` has been asked."""

    workers: int
    memory: int | None
    on_cards: bool
    as_json: bool


class Flags(NamedTuple):
    always_splits: bool = False
    checks: bool = False
    memory: int | None = None
    question: Question | None = None

    def encode(self) -> str:
        """The flags as one word of a command."""
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, word: str) -> Flags:
        flags = cls(*json.loads(word))
        return flags._replace(question=flags.question and Question(*flags.question))
