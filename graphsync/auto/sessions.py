"""What the chief remembers of one of the script's Sessions."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

from graphsync.analysis import ancestry
from graphsync.auto.replicas import Replicas
from graphsync.auto.steps import Kind
from graphsync.compat import Operation, Tensor
from graphsync.partition import roles

_MOST_ENDS = 512  # Some scripts build a new op for every run.


class Ends:
    """The runs with the same fetches and targets."""

    def __init__(self, fetches: Sequence[Tensor], targets: Sequence[Operation]) -> None:
        self.fetches, self.targets = list(fetches), list(targets)
        self.kinds: dict[Any, Kind] = {}
        self.unwatched = 0  # So many more of them are neither timed nor split.
        self._variables: tuple[set[str], set[str]] | None = None

    @property
    def used(self) -> set[str]:
        return self._look_at_graph()[0]

    @property
    def written(self) -> set[str]:
        return self._look_at_graph()[1]

    def _look_at_graph(self) -> tuple[set[str], set[str]]:
        if self._variables is None:
            ops = ancestry.ancestors([*self.fetches, *self.targets])
            used = {op.name for op in ops if op.type in roles.VARIABLES}
            self._variables = used, roles.written_by(ops)
        return self._variables


class SessionState:
    def __init__(self, sess: Any, config: Any, spare_pool: int) -> None:
        self.sess = weakref.proxy(sess)  # Or the script could not close it by letting go.
        self.config, self.spare_pool = config, spare_pool
        self.replicas: Replicas | None = None
        self.by_ids: dict[tuple[int, ...], Ends] = {}
        # What has run on the chief alone since the last split step. None may have changed anything.
        self.alone: set[Ends | None] = set()

    def ends(self, fetches: Sequence[Tensor], targets: Sequence[Operation]) -> Ends:
        key = (*map(id, fetches), *map(id, targets))
        if key not in self.by_ids:
            if len(self.by_ids) > _MOST_ENDS:
                self.by_ids = {
                    old: ends
                    for old, ends in list(self.by_ids.items())
                    if any(kind.record.runs > 1 for kind in list(ends.kinds.values()))
                }
                self.alone.add(None)
                self.alone.intersection_update([None])
            self.by_ids[key] = Ends(fetches, targets)
        return self.by_ids[key]

    def note_what_is_stale(self, replicas: Replicas) -> None:
        while self.alone:
            ends = self.alone.pop()
            if ends is None:
                replicas.fresh.clear()
            elif replicas.fresh:
                replicas.fresh -= ends.written
