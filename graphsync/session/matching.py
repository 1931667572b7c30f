"""Which of a worker's variables and saveable objects is which of the chief's.

They match by name. But a name such as `Variable_1` ends in a counter of TensorFlow's, which a spare
variable on one worker shifts. Those match by the lines that made them, and by their order.
"""

from __future__ import annotations

import collections
import re
from typing import Dict, NamedTuple, Sequence

from graphsync import compat
from graphsync.compat import Operation
from graphsync.engine import reports
from graphsync.engine.request import digest
from graphsync.util import frames
from graphsync.util.errors import MismatchError

_COUNTER = re.compile(r"(.+)_(\d+)")


class Item(NamedTuple):
    description: str  # Its dtype and shape.
    place: str  # The ps that it is on, or nothing.
    nbytes: int
    family: str  # Its name without TensorFlow's counters.
    made_at: int


Table = Dict[str, Item]  # By name, in the order of creation.


def describe(name: str, op: Operation, description: str, place: str, nbytes: int) -> Item:
    taken, parts = compat.names_in_use(op.graph), name.split("/")
    stems = []
    for index, part in enumerate(parts):
        match = _COUNTER.fullmatch(part)
        # TensorFlow counts only where the plain name is taken. In "tower_1" the script has.
        is_counted = match and "/".join([*parts[:index], match[1]]).lower() in taken
        stems.append(match[1] if match and is_counted else part)
    lines = [frame[1] for frame in op.traceback if frames.is_users(frame[0])]
    return Item(description, place, nbytes, "/".join(stems), digest(lines))


def match(tables: Sequence[Table]) -> list[dict[str, str]]:
    """Each worker's name for each of the chief's items that it has. All get the same."""
    names = [_match_one(tables[0], table, rank) for rank, table in enumerate(tables)]
    lines = []
    for name in tables[0]:
        views = [
            "".join(table[mine[name]][:2]) if name in mine else "none"
            for table, mine in zip(tables, names)
        ]
        if len(set(views) - {"none"}) > 1:
            lines += [f"  {name}", reports.sides(views, "    ")]
    if lines:
        raise MismatchError(
            "\n".join(["workers disagree on variables", *lines[:20]])
            + "\nEvery worker must build the same variables in the same order. Build those that "
            "only one worker has under worker_device()."
        )
    return names


def _match_one(chiefs: Table, mine: Table, rank: int) -> dict[str, str]:
    families: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, table in enumerate((chiefs, mine)):
        for name in table:
            # One name is in one family, even if only one worker has taken it for counted.
            family = min((each[name].family for each in (chiefs, mine) if name in each), key=len)
            families[family][side].append(name)
    result = {}
    for theirs, ours in families.values():
        pairs = _match_family(chiefs, theirs, mine, ours)
        # A server knows a variable by its name alone.
        if pairs is None or any(chiefs[a].place and a != b for a, b in pairs.items()):
            raise MismatchError(
                f"cannot tell which of worker {rank}'s variables {', '.join(ours[:8])} is which of "
                f"the chief's {', '.join(theirs[:8])}: TensorFlow has numbered them, and the two "
                "have not built the same ones in the same order. Give each a name= of its own."
            )
        result.update(pairs)
    return result


def _match_family(
    chiefs: Table, theirs: list[str], mine: Table, ours: list[str]
) -> dict[str, str] | None:
    """This worker's name for each of the chief's in one family, or None if that is unclear."""
    if sorted(theirs) == sorted(ours) and theirs != ours:
        return dict(zip(theirs, theirs))  # Counters would have come in order, so these are names.
    by_line: dict[int, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, (table, names) in enumerate([(chiefs, theirs), (mine, ours)]):
        for name in names:
            by_line[table[name].made_at][side].append(name)
    pairs = {
        a: b for both in by_line.values() if len(both[0]) == len(both[1]) for a, b in zip(*both)
    }
    taken = set(pairs.values())
    left = (
        [name for name in theirs if name not in pairs],
        [name for name in ours if name not in taken],
    )
    if all(left) and len(left[0]) != len(left[1]):
        return None
    pairs.update(zip(*left))
    places = {name: place for place, name in enumerate(ours)}
    order = [places[pairs[name]] for name in theirs if name in pairs]
    return pairs if order == sorted(order) else None  # Gradients pair by that order too.
