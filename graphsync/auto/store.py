"""Knows where the values of a Session's variables are, and moves them to where they are needed.

A variable is either whole or in shares. A whole one is the script's own, on the chief, and the
executors may have a current copy. Shares are either for speed, and go back into the script's
variable when it is next used; or they last, because the variable is too large, and the script's
own is then empty.
"""

from __future__ import annotations

import time
from typing import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import loading
from graphsync.auto.shares import Order, Spec
from graphsync.auto.workers import Workers
from graphsync.compat import BaseSession, Operation, tf
from graphsync.ops import variables
from graphsync.partition.layouts import Share

_SHARE_FOR_REFRESHING = 0.001
CHUNK_BYTES = 16 << 20
_MOST_BATCHES = 16  # Each needs a callable, which takes as long to make as a step's.


def batches(held: Sequence[Operation]) -> list[list[Operation]]:
    """The variables in batches that are few enough to be quick, and small beside the whole."""
    most = max(CHUNK_BYTES, sum(map(variables.bytes_held_by, held)) // _MOST_BATCHES)
    return variables.batches(list(held), variables.bytes_held_by, most)


def chunks(variable: Operation) -> Iterator[tuple[int, int]]:
    """Runs of a variable's rows. Each begins at a multiple of four, as random numbers must."""
    rows = variables.static_shape(variable)[0]
    count = max(1, CHUNK_BYTES * rows // variables.bytes_held_by(variable) // 4) * 4
    return ((first, min(rows, first + count)) for first in range(0, rows, count))


class Store:
    def __init__(self, sess: BaseSession, workers: Workers) -> None:
        self.whole = loading.Variables(sess)  # The chief's.
        self.fresh: set[str] = set()  # The whole variables of which executors have current copies.
        self.devices: dict[str, str] = {}  # Of the script's variables, where it has a choice.
        self.lasting: dict[str, Share] = {}
        self.must_stay_whole: set[str] = set()
        self.version = 0  # It counts the changes to `lasting`.
        self._sess, self._workers = sess, workers
        self._ops: dict[str, Operation] = {}
        self._layouts: dict[str, Share] = {}  # Of the variables that have nodes for their shares.
        self._in_shares: set[str] = set()  # Those whose values are there.
        self._refresh_at = 0.0

    # Whole variables.

    def add(self, held: Iterable[Operation], graph_def: tf.GraphDef | None = None) -> None:
        """Makes these readable: at once, or when that GraphDef is added to the Session."""
        new = [op for op in held if op.name not in self._ops]
        self._ops.update((op.name, op) for op in new)
        added = tf.GraphDef() if graph_def is None else graph_def
        self.whole.add(added, [op.node_def for op in new])
        if graph_def is None and new:
            compat.extend_session(self._sess, added)

    def find_devices(self, names: Iterable[str]) -> None:
        unknown = [name for name in names if name not in self.devices]
        if unknown:
            self.devices.update(self.whole.devices(unknown))

    def copies_of(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Copies of the chief's values of these variables.

        A fetched array may share its variable's memory.
        """
        return dict(zip(names, map(np.array, self.whole.read(names))))

    def restore(self, values: Mapping[str, np.ndarray]) -> None:
        self.whole.assign(list(values), list(map(np.array, values.values())))
        self.fresh.difference_update(values)

    def send(self, needed: Sequence[str]) -> None:
        """Sends the executors those of the `needed` variables that are stale.

        Now and then it sends all, as a GPU does not repeat an update bit for bit.
        """
        began = time.monotonic()
        if began > self._refresh_at:
            self.fresh.clear()
        is_all = not self.fresh
        stale = [self._ops[name] for name in needed if name not in self.fresh]
        if stale:
            for batch in batches(stale):
                names = [op.name for op in batch]
                self._workers.assign(names, self.whole.read(names))
                self.fresh.update(names)
        if is_all:
            self._refresh_at = began + (time.monotonic() - began) / _SHARE_FOR_REFRESHING

    # Shares.

    @property
    def borrowed(self) -> set[str]:
        """The variables that are in shares only for speed."""
        return self._in_shares.difference(self.lasting)

    def has_value(self, name: str) -> bool:
        """Whether a variable that is in `lasting` has been given a value."""
        return name in self._in_shares

    def absent_bytes(self) -> float:
        """How much less the chief holds than the script's variables would."""
        held = sum(variables.bytes_held_by(self._ops[name]) for name in self.lasting)
        return held * (1 - 1 / self._workers.size)

    def add_shares(self, layouts: Mapping[str, Share]) -> None:
        """Gives every worker the nodes for them, which a plan needs before it is loaded."""
        specs = []
        for name, layout in layouts.items():
            if name not in self._layouts:
                op = self._ops[name]
                dtype, device = op.get_attr("dtype"), self.devices.get(name, op.device)
                specs.append(Spec(name, op.type, dtype.as_datatype_enum, layout, device))
                self._layouts[name] = layout
        if specs:
            self._workers.add_shares(specs)

    def layout_of(self, name: str) -> Share | None:
        """The layout that the variable's shares have had, and have to keep."""
        return self._layouts.get(name)

    def scatter(self, names: Iterable[str]) -> None:
        """Copies the chief's whole variables into their shares, unless those have the values."""
        self._scatter([self._ops[name] for name in names if name not in self._in_shares])

    def _scatter(self, held: Sequence[Operation]) -> None:
        if held:
            for batch in batches(held):
                for op, value in zip(batch, self.whole.read([op.name for op in batch])):
                    self._allocate(op.name)
                    for first, end in chunks(op):
                        self.write_rows(op.name, first, value[first:end])

    def gather(self, names: Iterable[str]) -> None:
        """Makes the chief's own variables right again. Their shares no longer count."""
        wanted = sorted(self._in_shares.intersection(names)) if self._in_shares else []
        self._copy_to_chief(wanted)
        self._in_shares.difference_update(wanted)
        self.fresh.difference_update(wanted)

    def _copy_to_chief(self, names: Sequence[str]) -> None:
        if names:
            for batch in batches([self._ops[name] for name in names]):
                self.whole.assign([op.name for op in batch], [self.read(op.name) for op in batch])

    def _allocate(self, name: str) -> None:
        if name not in self._in_shares:
            layout, size = self._layouts[name], self._workers.size
            counts = [layout.own_length(rank, size) for rank in range(size)]
            self._workers.order([Order(name, 0, count, resizes=True) for count in counts])
            self._in_shares.add(name)

    def read(self, name: str) -> np.ndarray:
        op = self._ops[name]
        value = np.empty(variables.static_shape(op), op.get_attr("dtype").as_numpy_dtype)
        for first, end in chunks(op):
            value[first:end] = self.read_rows(name, first, end)
        return value

    def read_rows(self, name: str, first: int, end: int) -> np.ndarray:
        layout, size = self._layouts[name], self._workers.size
        runs = [layout.run_of(first, end, rank, size) for rank in range(size)]
        pieces = self._workers.order([Order(name, *own) for own, _ in runs])
        rows = np.empty([end - first, *layout.shape[1:]], pieces[0].dtype)
        for (_, places), piece in zip(runs, pieces):
            rows.reshape(-1, *layout.row_shape)[places] = piece
        return rows

    def write_rows(self, name: str, first: int, rows: np.ndarray) -> None:
        layout, size = self._layouts[name], self._workers.size
        runs = [layout.run_of(first, first + len(rows), rank, size) for rank in range(size)]
        flat = rows.reshape(-1, *layout.row_shape)
        self._workers.order([Order(name, *own, flat[places].copy()) for own, places in runs])

    # Shares that last.

    def split(self, layouts: Mapping[str, Share], initialized: Collection[str] = ()) -> None:
        """Holds these variables in shares from now on.

        Those that are `initialized` have a value, which moves into the shares.
        """
        self.add_shares(layouts)
        self.lasting.update(layouts)
        self.version += 1
        moved = [name for name in layouts if name in initialized]
        if moved:
            for batch in batches([self._ops[name] for name in moved]):
                names = [op.name for op in batch]
                self.scatter(names)
                self._empty(names)
                stale = [name for name in names if name in self.fresh]
                if stale:
                    self._workers.assign(stale, self._empties(stale))
                self.fresh.difference_update(names)

    def make_whole(self, names: Collection[str]) -> None:
        """Makes these variables whole for good, as a run needs them so."""
        held = self._in_shares.intersection(names)
        self.gather(names)
        for name in sorted(held):
            self._workers.order([Order(name, 0, 0, resizes=True)] * self._workers.size)
        for name in names:
            del self.lasting[name]
        self.must_stay_whole.update(names)
        self.version += 1

    def begin_writing(self, names: Sequence[str]) -> None:
        """Prepares the shares for `write_rows`.

        The script's own variables then count as initialized.
        """
        new = [name for name in names if name not in self._in_shares]
        for name in new:
            self._allocate(name)
        self._empty(new)

    def lend(self, names: Iterable[str]) -> None:
        """Puts the values into the script's own variables, for one run of its graph."""
        self._copy_to_chief(sorted(self._in_shares.intersection(names)))

    def take_back(self, names: Collection[str], written: Collection[str]) -> None:
        """Moves the values back into their shares, after the run for which they were lent."""
        unset = [name for name in written if name not in self._in_shares]
        unset = [n for n, is_set in zip(unset, self.whole.are_initialized(unset)) if not is_set]
        self._scatter([self._ops[name] for name in sorted(written) if name not in unset])
        self._empty(sorted(self._in_shares.intersection(names)))

    def _empties(self, names: Sequence[str]) -> list[np.ndarray]:
        return [np.empty(0, self._ops[name].get_attr("dtype").as_numpy_dtype) for name in names]

    def _empty(self, names: Sequence[str]) -> None:
        self.whole.assign(names, self._empties(names))
