"""Stands in for `horovod.tensorflow.keras.elastic` and `horovod.keras.elastic`."""

from __future__ import annotations

import math
from typing import Any

from graphsync.horovod.elastic import TensorFlowKerasState, run
from graphsync.horovod.keras.callbacks import Callback, Logs

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

_END_OF_EPOCH = object()  # As `stop_training`, it can be told from another callback's True.


class KerasState(TensorFlowKerasState):
    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)


class CommitStateCallback(Callback):
    """Commits after each epoch, and after so many batches; by default for 1% of the time.

    It waits until the next begins. By then the other callbacks have counted, in whatever order.
    """

    def __init__(self, state: KerasState, batches_per_commit: int | None = None) -> None:
        super().__init__()
        self.state, self.batches_per_commit = state, batches_per_commit or math.inf
        self.batches_remaining = self.batches_per_commit

    def on_train_begin(self, logs: Logs = None) -> None:
        self.batches_remaining = self.batches_per_commit

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.batches_remaining -= 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.batches_remaining = 0

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self.batches_remaining <= 0:
            self.commit()
        elif self.batches_per_commit == math.inf:
            self.state.commit_if_due()
        else:
            self.state.check_host_updates()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self.batches_remaining <= 0:
            self.commit()

    def on_train_end(self, logs: Logs = None) -> None:
        self.commit()

    def commit(self) -> None:
        self.batches_remaining = self.batches_per_commit
        self.state.commit()


class UpdateBatchStateCallback(Callback):
    """`state.batch` counts the epoch's batches. An epoch that is resumed has only the rest."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state, self._before = state, 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._before = self.state.batch

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = self._before + batch + 1
        steps = self.params.get("steps")
        if self._before and steps and self.state.batch >= steps and not self.model.stop_training:
            self.model.stop_training = _END_OF_EPOCH

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0
        if self.model.stop_training is _END_OF_EPOCH:
            self.model.stop_training = False


class UpdateEpochStateCallback(Callback):
    """`state.epoch` counts the epochs, whether or not `fit` is given it as `initial_epoch`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
