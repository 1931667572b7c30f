"""Decides which arrays travel as one."""

from __future__ import annotations

from typing import Hashable, Iterable


def groups(arrays: Iterable[tuple[Hashable, float]], below_bytes: int) -> list[list[int]]:
    """Given each array's kind and size: the positions of those that are to be joined.

    The small arrays of one kind form a group, as each transfer has a fixed cost. A large one goes
    alone, as joining it would cost a copy.
    """
    found: dict[Hashable, list[int]] = {}
    for position, (kind, nbytes) in enumerate(arrays):
        found.setdefault((kind,) if nbytes < below_bytes else position, []).append(position)
    return list(found.values())
