"""Horovod's callbacks for Keras."""

from __future__ import annotations

from typing import Any, Dict, Optional

import numpy as np
import tensorflow

import graphsync as gs
from graphsync import compat
from graphsync.compat import tf
from graphsync.horovod.functions import broadcast_listed
from graphsync.horovod.keras import backend
from graphsync.horovod.process_sets import global_process_set
from graphsync.ops import variables

Callback: Any = tensorflow.keras.callbacks.Callback
ModelCheckpoint: Any = tensorflow.keras.callbacks.ModelCheckpoint


Logs = Optional[Dict[str, Any]]  # By the name of a metric.


class BroadcastGlobalVariablesCallback(Callback):
    """After the first batch, when the optimizer has made its variables, all get the root's."""

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False
        self._local: list[Any] = []
        for variable in tf.nest.flatten([] if local_variables is None else local_variables):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        if not hasattr(var, "assign"):
            raise ValueError(f"local_variables must be variables: got {var!r}")
        self._local.append(compat.unwrapped(var))
        gs.allow_drift([var])

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        self.broadcast_done, local = True, set(map(id, self._local))
        state = compat.state_of_optimizer(self.model.optimizer)
        own = variables.listed([*self.model.weights, *state])
        seen = set(map(id, own))
        others = [] if tf.executing_eagerly() else tf.global_variables()
        for chosen, by_name in [(own, False), ([v for v in others if id(v) not in seen], True)]:
            shared = [variable for variable in chosen if id(variable) not in local]
            backend.evaluate(broadcast_listed(shared, self.root_rank, global_process_set, by_name))


class MetricAverageCallback(Callback):
    """Averages an epoch's logs over the workers. Put it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        keys = sorted(logs)
        means = gs.allreduce(
            [np.asarray(logs[key], np.float64) for key in keys], name=" ".join(keys)
        )
        for key, mean in zip(keys, means):
            logs[key] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(Callback):
    """From `start_epoch` until `end_epoch`, the rate is `initial_lr * multiplier(epoch)`.

    A constant multiplier is applied anew at each epoch. Without `staircase`, epochs have fractions.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: Any,
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr must be a number")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch: Any = steps_per_epoch
        self.current_epoch = 0
        self._momentum: float | None = None  # Its own value, while it is corrected.

    @property
    def _rate(self) -> Any:
        optimizer = self.model.optimizer
        return optimizer.learning_rate if hasattr(optimizer, "learning_rate") else optimizer.lr

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self.staircase and not self.steps_per_epoch:
            samples, batch = self.params.get("samples"), self.params.get("batch_size")
            self.steps_per_epoch = self.params.get("steps") or (
                samples and batch and samples // batch
            )
            if not self.steps_per_epoch:
                raise ValueError(
                    "Keras does not know the length of an epoch: give "
                    f"{type(self).__name__} steps_per_epoch"
                )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch, end = self.current_epoch, float("inf") if self.end_epoch is None else self.end_epoch
        if not self.start_epoch <= epoch < end or (self.staircase and batch):
            return
        old = backend.read(self._rate)
        new = self.initial_lr * self.multiplier(
            epoch if self.staircase else epoch + batch / self.steps_per_epoch
        )
        backend.write(self._rate, new)
        if self.momentum_correction and old and new != old:
            self._correct_momentum(new / old)

    def _correct_momentum(self, factor: float) -> None:
        """Scales the momentum for one step, as if past gradients had had the new rate."""
        momentum = getattr(self.model.optimizer, "momentum", None)
        if hasattr(momentum, "assign"):
            self._momentum = backend.read(momentum)
            backend.write(momentum, self._momentum * factor)
        elif momentum:  # A traced step would not read a plain number again.
            for velocity in compat.velocities_of(self.model.optimizer):
                velocity.assign(velocity * factor)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._momentum is not None:
            backend.write(self.model.optimizer.momentum, self._momentum)
            self._momentum = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = backend.read(self._rate)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate steadily from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self.steps_per_epoch) / warmup_epochs  # With this batch.
            return (1 + done * (gs.size() - 1)) / gs.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose > 0 and gs.is_chief():
            print(
                f"\nEpoch {epoch + 1}: the warm-up has ended, at a rate of "
                f"{backend.read(self._rate):g}."
            )


class BestModelCheckpoint(ModelCheckpoint):
    """Keeps the best model only. Set its `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Any = "epoch",
    ) -> None:
        # Keras 3 checks the path's ending.
        path = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(path, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None
