"""Runs a script for a few steps, notes what each worker does, and changes none of its files.

After those steps it repeats their results without running them, so that the script soon reaches the
lines at which it saves.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import traceback
from typing import Any, NoReturn

import numpy as np

import graphsync as gs
from graphsync import compat
from graphsync.check import comparing, files, findings, own_work, runs
from graphsync.cluster import world
from graphsync.compat import Method, tf
from graphsync.engine.request import END_OF_TRAINING, digest
from graphsync.ops import variables
from graphsync.ops.barrier import Barrier
from graphsync.ops.lowering import lower
from graphsync.process.exits import exit_now, stop_job
from graphsync.runtime import api
from graphsync.training import drift
from graphsync.training.gradients import values_of
from graphsync.util import frames

STEPS = 6
_REPEAT_SECS, _ENDING_SECS = 3, 5
_ENOUGH = "graphsync --check has seen enough"


class Checker:
    def __init__(self) -> None:
        self.facts = findings.Facts()
        self._results: dict[runs.Plan, Any] = {}
        self._done_at: float | None = None
        self._has_run_out = False
        self._ending = threading.Lock()

    def __call__(self, run: runs.Run) -> list[Any]:
        facts, plan = self.facts, run.plan
        waited = 0 if self._done_at is None else time.monotonic() - self._done_at
        is_main = threading.current_thread() is threading.main_thread()
        if waited > _REPEAT_SECS + _ENDING_SECS and is_main:
            self.finish(None)
        if not plan.is_training:
            if plan.loads:
                facts.start_line = frames.here()
            return run.make()
        if waited > _REPEAT_SECS:
            if self._has_run_out:
                self.finish(None)
            self._has_run_out = True
            raise tf.errors.OutOfRangeError(None, None, _ENOUGH)
        if self._done_at is not None and self._results:
            if plan not in self._results:  # It differs only in what it fetches.
                self._results[plan] = run.blanks()
            return self._results[plan]
        return self._step(run)

    def _step(self, run: runs.Run) -> list[Any]:
        files.protect()
        facts = self.facts
        if not facts.weights:
            facts.step_line = frames.here()
            facts.weights.append(comparing.checksums(run.sess))
        if run.plan not in self._results:
            facts.note_graph(run)
        results = self._results[run.plan] = run.make_and_sample()
        facts.samples.append(comparing.sample(run))
        facts.weights.append(comparing.checksums(run.sess))
        facts.note_gpus(run.sess)
        if len(facts.samples) == STEPS:
            self._done_at = time.monotonic()
        return results

    def tape_gradient(
        self,
        original: Method,
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Wraps `GradientTape.gradient`, which marks a step in eager code and in a tf.function."""
        gradients = original(tape, target, sources, *args, **kwargs)
        everything = zip(
            map(compat.unwrapped, tf.nest.flatten(sources)), tf.nest.flatten(gradients)
        )
        pairs = [(v, g) for v, g in everything if drift.is_compared(v) and g is not None]
        if pairs and compat.is_eager_outside():
            # Eager variables need not have names of their own.
            names = [f"{variables.name_of(v)} ({variables.describe(v)})" for v, _ in pairs]
            values = [tf.convert_to_tensor(v) for v, _ in pairs] + [values_of(g) for _, g in pairs]
            note = functools.partial(self._note_eager_step, frames.here(), names)
            tf.numpy_function(note, values, tf.bool)
        return gradients

    def _note_eager_step(self, line: str, names: list[str], *values: np.ndarray) -> bool:
        """Notes an eager step. `values` are the variables before it, and then their gradients."""
        files.protect()
        facts = self.facts
        if self._done_at is None:
            facts.step_line, facts.is_eager = line, True
            sums = list(map(variables.checksum, map(np.asarray, values)))
            # Several tapes may train a part of the variables each.
            latest = facts.weights[-1] if facts.weights else {}
            facts.weights.append({**latest, **dict(zip(names, zip(names, sums)))})
            facts.samples.append((digest(sums[len(names) :]), {}))
            if len(facts.samples) == STEPS:
                self._done_at = time.monotonic()
        elif time.monotonic() - self._done_at > _REPEAT_SECS:
            raise StopIteration(_ENOUGH)  # TensorFlow makes an OutOfRangeError of it.
        return True

    def finish(self, error: BaseException | None) -> NoReturn:
        """Reports the findings, and exits.

        An `error` after the steps comes of their being cut short, and does not count.
        """
        self._ending.acquire()
        if isinstance(error, SystemExit) and gs.is_initialized() and gs.is_ps():
            raise error
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if error is not None and not is_clean and self._done_at is None:
            traceback.print_exception(type(error), error, error.__traceback__)
            if not (self.facts.samples and isinstance(error, tf.errors.OutOfRangeError)):
                stop_job("--check has stopped, as the script fails in its first steps")
        files.protect(False)
        status = 0
        with own_work.inside():
            if not gs.is_initialized():  # The script has not been ported at all.
                gs.init()
            if not gs.is_ps():
                self.facts.checkpoints = files.skipped
                everyone = _gather(self.facts)
                status = findings.report(everyone) if gs.is_chief() else 0
        files.remove_scratch_folder()
        api.current().on_exit(0)
        world.finalize()
        exit_now(status)  # The script's threads may never end.


def _gather(facts: findings.Facts) -> list[findings.Facts]:
    """Every worker's facts.

    The barrier ends the steps of those who still train, and may meet a Session's own first.
    """
    ending = Barrier(api.current().group, None, "the end of the session")
    for _ in range(5):
        lower.now(ending, key=END_OF_TRAINING)
        with contextlib.suppress(gs.PeerFinishedError):
            return gs.allgather_object(facts)
    return gs.allgather_object(facts)
