"""Keeps the workers of an `--auto` job on the same weights, and stops the job if that fails."""

from __future__ import annotations

import collections
import time
import weakref
from typing import Any, Callable

import graphsync as gs
from graphsync.auto import comparing, files, meeting, races, report, runs, sessions
from graphsync.auto.runs import steps
from graphsync.engine.request import digest

_COST_SHARE = 1 / 1000  # Of the training's time, for the checks.


class Guard:
    def __init__(self, stops: bool) -> None:
        self._stops = stops and gs.size() > 1
        self._next_check, self._last_check = 1, (0, time.monotonic())
        self._samples: list[list[Any]] = []  # For each step, every worker's.
        self._has_trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._line = ""
        files.checks.append(self.check_weights)

    def __call__(self, run: runs.Run, proceed: Callable[[], Any]) -> Any:
        plan, sess = run.plan, run.sess
        if not plan.is_training:
            results = proceed()
            if plan.loaded and meeting.meet("initializer") is not None:
                sessions.copy_from_chief(sess, plan.loaded)
            return results
        if sess not in self._has_trained:  # The script may have assigned weights by hand.
            self._has_trained.add(sess)
            if meeting.meet("first step") is not None:
                sessions.copy_from_chief(sess, None, is_quiet=True)
        is_early = steps.done < comparing.FIRST_STEPS
        run.wants_sample |= is_early
        results = proceed()
        steps.done += 1
        if is_early:
            self._line = self._line or report.here()
            self._compare_data(meeting.meet("first steps", comparing.sample(run)))
        if steps.done >= self._next_check:
            self.check_weights(sess)
        if self._stops and not is_early:
            steps.unobserved = self._next_check - 1
        return results

    def finish(self) -> None:
        if self._samples and steps.done < comparing.FIRST_STEPS:
            self._stop_if_unsharded()
        if not steps.done:
            report.say("the script has run no training step, so nothing was averaged", "at the end")

    def _compare_data(self, samples: list[Any] | None) -> None:
        if samples is not None:
            self._samples.append(samples)
            sizes = [
                collections.Counter(rows for _, rows in inputs.values()) for _, inputs in samples
            ]
            if len(self._samples) == 1 and all(sizes):
                rows = [size.most_common(1)[0][0] for size in sizes]
                report.say(
                    f"the effective batch size is {sum(rows)}, of which the chief has {rows[0]}"
                )
        if steps.done == comparing.FIRST_STEPS:
            self._stop_if_unsharded()

    def _stop_if_unsharded(self) -> None:
        if (
            self._stops
            and self._samples
            and comparing.have_the_same_data(list(zip(*self._samples)))
        ):
            report.stop(
                f"{self._line}: all workers compute the same gradients, or get the same batches, "
                f"so the job would only repeat one worker's work. {comparing.SHARD_FIX}"
            )

    def check_weights(self, sess: Any) -> None:
        """Each check sets the step of the next: soon at first, and never so often that it costs."""
        if not self._stops or sess not in self._has_trained or not meeting.can_meet():
            return
        began, (last_step, last_time) = time.monotonic(), self._last_check
        mine = comparing.checksums(sess)
        step_secs = (began - last_time) / max(1, steps.done - last_step)
        interval = (time.monotonic() - began) / _COST_SHARE / max(step_secs, 1e-6)
        everyone = meeting.meet("weights", (steps.done, digest(list(mine.values())), interval))
        self._last_check = steps.done, time.monotonic()
        counts, digests, intervals = zip(*everyone or [(steps.done, 0, 0)])
        if steps.done >= self._next_check:
            self._next_check = steps.done + int(min(steps.done, max(10, intervals[0])))
        if len(set(counts)) == 1 and len(set(digests)) > 1:
            self._mend_or_stop(sess, mine)

    def _mend_or_stop(self, sess: Any, mine: dict[str, str]) -> None:
        names = comparing.differing(gs.allgather_object(mine)) or list(mine)
        trained = {variable.op.name: variable for variable in comparing.trained(sess.graph)}
        racing = races.by_variable(gs.allgather_object(races.note(sess)))
        drifting = [name for name in names if name not in racing]
        if drifting:
            report.stop(
                f"{report.line_of(trained[drifting[0]].op)}: {', '.join(drifting[:5])} differs "
                f"between the workers after step {steps.done}. The script changes it from each "
                "worker's own data or random numbers. Pass that change through "
                "graphsync.allreduce; or if the variable may differ, make it with trainable=False."
            )
        sessions.copy_from_chief(sess, [trained[name] for name in names], is_quiet=True)
        report.say(
            f"{races.CAUSE}, so the workers' weights come to differ a little. They are set to the "
            f"chief's from time to time. That can be avoided. {races.FIX}",
            racing[names[0]],
        )
