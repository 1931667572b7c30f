"""Hands out the rows of a data set, so that they do not depend on the number of workers."""

from __future__ import annotations

import numpy as np

from graphsync.runtime import api
from graphsync.util.checks import check_whole


class RowSampler:
    """Gives each step its batch of row indices, and each worker its part of that batch.

    A batch follows from the step alone, and the step is committed with the weights. So across any
    restarts and changes of size, an epoch trains on each row exactly once. The workers' parts may
    differ in length, and may be empty: give `DistributedOptimizer` that length as its `weight`.

    Args:
        rows: How many the data set has.
        batch_size: For all workers together. An epoch's last batch has the rows that are left.
        seed: For the order, which is new in each epoch. With None the rows come in their own.

    Example:
        sampler = gs.RowSampler(10, batch_size=4)
        mine = [row for step in range(sampler.steps_per_epoch) for row in sampler.rows(step)]
        assert sorted(sum(gs.allgather_object(mine), [])) == list(range(10))
    """

    def __init__(self, rows: int, batch_size: int, seed: int | None = 0) -> None:
        self._rows = check_whole("rows", rows, 1)
        self._batch_size = check_whole("batch_size", batch_size, 1)
        self._seed = None if seed is None else check_whole("seed", seed, 0, 2**32 - 1)
        self.steps_per_epoch = -(-self._rows // self._batch_size)
        self._order: tuple[int, np.ndarray] | None = None  # With its epoch.

    def batch(self, step: int) -> np.ndarray:
        """The rows of all workers. Steps count from 0, and on through the epochs."""
        epoch, place = divmod(check_whole("step", step, 0), self.steps_per_epoch)
        first = place * self._batch_size
        if self._seed is None:
            return np.arange(first, min(first + self._batch_size, self._rows))
        order = self._order
        if order is None or order[0] != epoch:
            shuffled = np.random.RandomState([self._seed, epoch]).permutation(self._rows)
            order = self._order = epoch, shuffled
        return order[1][first : first + self._batch_size].copy()

    def rows(self, step: int) -> np.ndarray:
        """This worker's part of the step's batch."""
        return np.array_split(self.batch(step), api.size())[api.rank()]
