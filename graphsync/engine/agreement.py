"""The table of who has asked for what. Every worker holds the same one."""

from __future__ import annotations

from typing import Any, Hashable, Iterator, NamedTuple

from graphsync.engine.request import Request


class Entry(NamedTuple):
    """What a worker announces of one request."""

    signature: Hashable
    hint: Hashable
    payload: Any
    problem: str | None
    is_ambiguous: bool
    is_prefetched: bool


class Row:
    """The requests that pair with one another."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.entries: dict[int, Entry] = {}  # By rank.
        self.request: Request | None = None  # This worker's own.


class Table:
    def __init__(self) -> None:
        self._rows: dict[Hashable, list[Row]] = {}

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter([row for rows in self._rows.values() for row in rows])

    def enter(self, key: Hashable, rank: int, entry: Entry) -> tuple[Row, bool]:
        """Puts an entry in the table.

        Returns its row, and whether that worker now has two like requests pending.
        """
        rows, is_twin = self._rows.setdefault(key, []), False
        for row in rows:
            if rank not in row.entries:
                break
            is_twin |= row.entries[rank].signature == entry.signature
        else:
            row = Row(key)
            rows.append(row)
        row.entries[rank] = entry
        return row, is_twin

    def remove(self, row: Row) -> None:
        self._rows[row.key].remove(row)
        if not self._rows[row.key]:
            del self._rows[row.key]

    def ranks(self, key: Hashable) -> list[int]:
        """The workers that wait under this key."""
        return sorted(self._rows[key][0].entries) if key in self._rows else []
