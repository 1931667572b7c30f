"""The options of --auto, as the command line hands them to each worker."""

from __future__ import annotations

import json
from typing import NamedTuple


class Flags(NamedTuple):
    always_splits: bool = False
    checks: bool = False
    memory: int | None = None

    def encode(self) -> str:
        """As one word of a command."""
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, word: str) -> Flags:
        return cls(*json.loads(word))
