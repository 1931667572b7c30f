"""Monitored sessions, Savers and Estimators."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import types
from typing import Any, Callable, Iterable, Iterator

import tensorflow.compat.v1 as tf
from tensorflow.python.training import monitored_session

from graphsync.compat.classes import BaseSession, Operation, Variable
from graphsync.compat.patching import Method, patch
from graphsync.compat.versions import VERSION

ESTIMATOR_MODULE = "tensorflow_estimator.python.estimator.estimator"


def raw_session(session: BaseSession) -> BaseSession:
    """The Session inside a MonitoredSession, whose own `run` would set off its hooks."""
    return session._tf_sess() if hasattr(session, "_tf_sess") else session


def wrap_monitored_close(wrapper: Callable[..., None]) -> None:
    """Closes all MonitoredSessions by `wrapper(close, hooks, error_type)`."""

    def close(original: Method, self: Any, exception_type: type | None = None) -> None:
        self._hooks = list(self._hooks)
        wrapper(functools.partial(original, self), self._hooks, exception_type)

    patch(monitored_session._MonitoredSession, "_close_internal", close)


def wrap_monitored_hooks(
    change: Callable[[list[tf.train.SessionRunHook]], list[tf.train.SessionRunHook]],
) -> None:
    """Gives every MonitoredSession the hooks that `change` makes of its own."""

    def initialize(
        original: Method,
        self: Any,
        session_creator: tf.train.SessionCreator,
        hooks: Iterable[tf.train.SessionRunHook] | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(self, session_creator, change(list(hooks or ())), *args, **kwargs)

    patch(monitored_session._MonitoredSession, "__init__", initialize)


def last_step_of(hook: tf.train.StopAtStepHook) -> int | None:
    return hook._last_step


def set_last_step(hook: tf.train.StopAtStepHook, step: int) -> None:
    hook._last_step = step


def as_chiefs_config(run_config: tf.estimator.RunConfig, master: str) -> tf.estimator.RunConfig:
    result = copy.copy(run_config)
    result._is_chief, result._master = True, master
    return result


@contextlib.contextmanager
def estimator_configured(
    estimator: tf.estimator.Estimator, run_config: tf.estimator.RunConfig
) -> Iterator[None]:
    before = estimator._config, estimator._model_dir
    estimator._config, estimator._model_dir = run_config, run_config.model_dir
    try:
        yield
    finally:
        estimator._config, estimator._model_dir = before


def saved_by(saver: tf.train.Saver) -> list[Any]:
    """The variables and saveable objects that a Saver has been given."""
    given = getattr(saver, "_var_list", None) or []
    return tf.nest.flatten(list(given.values() if isinstance(given, dict) else given))


def is_save_due(hook: tf.train.CheckpointSaverHook, step: int) -> bool:
    """Whether it would save after the run that starts from this step."""
    return hook._timer.should_trigger_for_step(step + hook._steps_per_run)


def step_format(saver: tf.train.Saver) -> str:
    return "08d" if saver._pad_step_number else "d"


class CrossReplicaOptimizer(tf.train.Optimizer):
    def _distributed_apply(
        self,
        distribution: tf.distribute.Strategy,
        grads_and_vars: Any,
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Operation:
        """What TensorFlow's own wrappers, and old code, call in cross-replica context."""
        return self.apply_gradients(grads_and_vars, global_step, name)


OPTIMIZER_METHODS = ("minimize", "compute_gradients", "apply_gradients", "_distributed_apply")


def saving_methods() -> types.SimpleNamespace:
    """Where checkpoints, events and exports are written, and files are changed."""
    checkpoints = "checkpoint.checkpoint" if VERSION >= (2, 10) else "training.tracking.util"
    modules = {
        "checkpoints": checkpoints,
        "file_io": "lib.io.file_io",
        "events": "summary.writer.event_file_writer",
        "writer": "summary.writer.writer",
        "summary_ops": "ops.gen_summary_ops",
        "builder": "saved_model.builder_impl",
    }
    found = {key: importlib.import_module(f"tensorflow.python.{m}") for key, m in modules.items()}
    return types.SimpleNamespace(
        file_io=found["file_io"],
        save_objects=(found["checkpoints"].TrackableSaver, "save"),
        add_event=(found["writer"].SummaryToEventTransformer, "_add_event"),
        taking_a_folder=[
            (found["events"].EventFileWriter, "__init__"),
            (found["summary_ops"], "create_summary_file_writer"),
            (found["builder"]._SavedModelBuilder, "__init__"),
        ],
        estimator_export="_export_all_saved_models",
    )


def sums_repeated_rows_first(optimizer: tf.train.Optimizer) -> bool:
    """Whether the optimizer sums the repeated rows of a sparse gradient before it uses them.

    TensorFlow's own `apply_gradients` does, unless a subclass asks for the rows as they are.
    """
    apply_gradients = getattr(optimizer.apply_gradients, "__func__", None)
    if apply_gradients is not tf.train.Optimizer.apply_gradients:
        return False
    plain = tf.train.Optimizer, tf.train.GradientDescentOptimizer
    names = "_apply_sparse_duplicate_indices", "_resource_apply_sparse_duplicate_indices"
    return all(getattr(type(optimizer), n) in [getattr(cls, n) for cls in plain] for n in names)
