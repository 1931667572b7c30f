"""Makes `Estimator.train` follow the chief, when it is given one of graphsync's hooks.

Before any hook runs, an Estimator decides from its own folder whether to train at all, and sets
itself up to write there.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import types
import uuid
from typing import Iterable, Iterator, Sequence

import wrapt

from graphsync import compat
from graphsync.compat import Method, tf
from graphsync.engine.request import END_OF_TRAINING
from graphsync.ops.allgather import gather_objects
from graphsync.ops.barrier import Barrier
from graphsync.ops.broadcast import send_object
from graphsync.ops.lowering import lower
from graphsync.runtime import api
from graphsync.runtime.job import Job
from graphsync.session import checkpoints
from graphsync.session.stopping import StopTogetherHook
from graphsync.util import errors

_NAME, _END = "the start of Estimator.train", "the end of Estimator.train"


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Wraps `Estimator.train`. That must precede the script's look-up of it, and so its hooks."""

    def wrap(module: types.ModuleType) -> None:
        module.Estimator.train = _following_the_chief(module.Estimator.train)

    wrapt.register_post_import_hook(wrap, compat.ESTIMATOR_MODULE)


def _following_the_chief(original: Method) -> Method:
    @functools.wraps(original)
    def train(
        self: tf.estimator.Estimator,
        input_fn: Method,
        hooks: Iterable[tf.train.SessionRunHook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[tf.train.CheckpointSaverListener] | None = None,
    ) -> tf.estimator.Estimator:
        hooks = list(hooks or ())
        if not any(isinstance(hook, StopTogetherHook) for hook in hooks):
            return original(self, input_fn, hooks, steps, max_steps, saving_listeners)
        job = api.current()
        start, sharers = _meet(job, self.model_dir)
        is_silent = job.group.rank() in sharers and not job.layout.ps
        if steps is None and max_steps is not None and max_steps > 0:
            if start >= max_steps:
                return self
            hooks, max_steps = [*hooks, tf.train.StopAtStepHook(last_step=max_steps)], None
        with _configured(job, self, is_silent):
            listeners = None if is_silent else saving_listeners
            original(self, input_fn, hooks, steps, max_steps, listeners)
        if sharers and not job.layout.ps:  # They may read the chief's last checkpoint next.
            with contextlib.suppress(errors.PeerFinishedError):
                lower.now_in_each([Barrier(job.group, None, _END)], END_OF_TRAINING)
        return self

    return train


def _meet(job: Job, folder: str) -> tuple[int, list[int]]:
    """The chief's step, and the other workers whose folder is the same."""
    group, start, token = job.group, 0, f".graphsync-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as undo:
        if group.is_chief:
            newest = checkpoints.find_newest(folder)
            if newest is not None:
                checkpoints.check_tensorflow_finds(folder, newest)
                start = int(tf.train.load_variable(newest, tf.GraphKeys.GLOBAL_STEP))
            tf.io.gfile.makedirs(folder)
            with tf.io.gfile.GFile(os.path.join(folder, token), "w") as file:
                file.write(token)
            undo.callback(tf.io.gfile.remove, os.path.join(folder, token))
        start, token = send_object(group, (start, token), 0, _NAME)
        is_shared = not group.is_chief and tf.io.gfile.exists(os.path.join(folder, token))
        answers = gather_objects(group, is_shared, _NAME)
    return start, [rank for rank, answer in enumerate(answers) if answer]


@contextlib.contextmanager
def _configured(job: Job, estimator: tf.estimator.Estimator, is_silent: bool) -> Iterator[None]:
    """With no ps, each worker initialises its own variables, as only TensorFlow's chief does."""
    with contextlib.ExitStack() as undo:
        if not job.layout.ps:
            config = compat.as_chiefs_config(estimator.config, job.session_target())
            if is_silent:
                config = config.replace(
                    model_dir=undo.enter_context(tempfile.TemporaryDirectory()),
                    save_checkpoints_steps=None,
                    save_checkpoints_secs=None,
                    save_summary_steps=0,
                    log_step_count_steps=None,
                )
            undo.enter_context(compat.estimator_configured(estimator, config))
        yield
