"""One kind of step: the runs of a Session with the same fetches and feeds."""

from __future__ import annotations

import itertools
import traceback
from typing import Any, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import loading
from graphsync.auto.policy import Policy
from graphsync.compat import Operation, Tensor, tf
from graphsync.partition import roles
from graphsync.partition.nodes import Unsplittable
from graphsync.partition.plan import Inputs, Plan
from graphsync.partition.propagation import HEAVY
from graphsync.partition.step import Step
from graphsync.util import frames

NO_MODEL = "it runs no model"
_MOST_PLANS = 12
_plans = itertools.count()


class Record:
    """What the report says of a kind of step. It outlives the Session."""

    def __init__(self) -> None:
        self.line = frames.here()
        self.policy = Policy()
        self.runs = self.split_runs = 0
        self.secs = self.input_secs = self.split_secs = 0.0
        self.share = self.heavy_share = 0.0  # See `Work`.
        self.is_sharded = False
        self.refusal = ""  # Why it is never split.
        self.obstacles: list[str] = []


class Kind:
    def __init__(
        self,
        sess: Any,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
        fed: Sequence[str],
        flags: Mapping[str, bool],
    ) -> None:
        self.record = Record()
        self.fetches, self.targets, self.flags = fetches, targets, flags
        self.step: Step | None = None
        self.sess, self._fed = sess, fed
        self._plans: list[Plan] = []
        self._callables: dict[Any, Any] = {}

    def refuse(self, reason: str, op: Operation = None) -> None:
        self.record.refusal = reason + (f" ({frames.line_of(op)})" if op is not None else "")
        self.step, self._plans = None, []

    def _give_up(self, error: Exception) -> None:
        """The script's own graph gives the right result, whatever has stopped the planner."""
        if isinstance(error, Unsplittable):
            return self.refuse(str(error), error.op)
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.refuse(f"the planner has failed, with {error!r} in {place.name}")

    def read_graph(self) -> Step | None:
        if self.step is None and not self.record.refusal:
            fed = list(map(self.sess.graph.get_tensor_by_name, self._fed))
            try:
                if not all(roles.is_fetchable(t.dtype.base_dtype) for t in [*fed, *self.fetches]):
                    raise Unsplittable("it is given a handle, or asks for one")
                self.step = Step(self.fetches, self.targets, fed, self.flags)
                _check_worth(self.step)
            except Exception as error:
                self._give_up(error)
        return self.step

    def _call(self, feeds: Inputs, fetches: Sequence[str], targets: Sequence[str]) -> list[Any]:
        key = tuple(feeds), tuple(fetches), tuple(targets)
        if key not in self._callables:
            self._callables[key] = loading.make_callable(self.sess, *key)
        return compat.with_errors_of(self.sess, self._callables[key], *feeds.values())

    def take_input(self, step: Step, feeds: Inputs) -> dict[str, np.ndarray]:
        inputs = dict(feeds)
        if step.drawn or step.input_targets:
            found = self._call(feeds, step.drawn, step.input_targets)
            for name, value in zip(step.drawn, found):
                inputs[name] = (
                    np.array(value, object) if isinstance(value, bytes) else np.asarray(value)
                )
        return inputs

    def run_whole(self, step: Step, inputs: Inputs) -> list[Any]:
        """In the script's own graph, once its input has been taken."""
        done = set(step.input_targets)
        targets = [op.name for op in self.targets if op.name not in done]
        fetches = [tensor.name for tensor in self.fetches]
        return self._call(inputs, fetches, targets) if fetches or targets else []

    def plan_for(
        self, step: Step, inputs: Inputs, size: int, draws_all: bool, is_sharded: bool = False
    ) -> tuple[Plan, int] | None:
        """With the number of rows; or None, if this run has to be whole."""
        for plan in self._plans:
            rows = plan.rows_in(inputs)
            if rows is not None and plan.is_sharded == is_sharded:
                return (plan, rows) if rows >= size else None
        if len(self._plans) == _MOST_PLANS:
            return None
        try:
            plan = Plan(step, inputs, f"graphsync_plan_{next(_plans)}/", draws_all, is_sharded)
        except Exception as error:
            # Other shapes may do better, if it has had a plan or this run has a single row.
            if not self._plans and not any(value.shape[:1] == (1,) for value in inputs.values()):
                self._give_up(error)
            return None
        if not self._plans:
            self.record.share, self.record.heavy_share = plan.work[:2]
            found = [f"{what} ({frames.line_of(op)})" for what, op in plan.work.obstacles[:20]]
            self.record.obstacles = list(dict.fromkeys(found))[:2]
        self._plans.append(plan)
        rows = plan.rows_in(inputs)
        return (plan, rows) if rows is not None and rows >= size else None


def _check_worth(step: Step) -> None:
    for device in {node.op.device for node in step.order} - {""}:
        spec = tf.DeviceSpec.from_string(device)
        if spec.device_index or spec.job not in (None, "localhost"):
            raise Unsplittable(f"it is spread over devices already, such as {device}")
    if not any(node.role == roles.VARIABLE or node.type in HEAVY for node in step.order):
        raise Unsplittable(NO_MODEL)
