"""Repeats a run in scratch Sessions, on copies of the script's variables."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync.auto.replicas import Replicas
from graphsync.auto.sessions import SessionState
from graphsync.compat import tf
from graphsync.partition import plan as planning
from graphsync.partition.inference.assumptions import Inputs
from graphsync.partition.lowering import whole
from graphsync.partition.lowering.calls import Mode
from graphsync.partition.plan import Plan
from graphsync.partition.sizes import Symbol
from graphsync.partition.step.nodes import Node, Out
from graphsync.partition.step.step import Step


class Outcome(NamedTuple):
    fetched: Sequence[Any]
    variables: Mapping[str, np.ndarray]  # Those that are written, afterwards.


class Trial:
    """Repeats a whole run, whose random ops and Python functions give what its journal has kept."""

    def __init__(
        self,
        state: SessionState,
        replicas: Replicas,
        inputs: Inputs,
        before: Mapping[str, np.ndarray],
        written: Sequence[str],
    ) -> None:
        self._state, self._replicas, self._inputs = state, replicas, inputs
        self._before, self._written = before, written
        self._changed = list(before)

    def _reset(self) -> None:
        self._state.callbacks.journal.rewind()
        self._replicas.store.restore({name: self._before[name] for name in self._changed})
        self._changed = list(self._written)

    def split(self, plan: Plan, given: Mapping[Symbol, int], fetches: Sequence[Out]) -> Outcome:
        lowered, size = plan.fetching(fetches).lower(Mode.REPLAY), self._replicas.workers.size
        self._reset()
        values = self._state.feeds_for(lowered, self._inputs, given, size)
        fetched = list(map(_copy, self._replicas.run(lowered, values)))
        self._replicas.store.gather(self._replicas.store.borrowed)
        return Outcome(fetched, self._replicas.store.copies_of(self._written))

    def whole(
        self, literal: Step, fetches: Sequence[Out], given: Mapping[Out, np.ndarray]
    ) -> Outcome:
        """Runs the step whole. The readers of the `given` tensors get those values instead."""
        lowered = whole.lower(literal, planning.new_prefix(), Mode.REPLAY, fetches, given)
        self._replicas.load([lowered], is_alone=True)
        self._reset()
        inputs = {**self._inputs, **{tensor.name: np.array(given[tensor]) for tensor in given}}
        fetched = list(map(_copy, self._replicas.run_alone(lowered, inputs)))
        return Outcome(fetched, self._replicas.store.copies_of(self._written))


def _copy(value: Any) -> Any:
    """A copy of a fetched value, if that may share a variable's memory."""
    return np.array(value) if isinstance(value, np.ndarray) and value.base is not None else value


@contextlib.contextmanager
def opened(
    state: SessionState,
    variables: Sequence[Node],
    inputs: Inputs,
    before: Mapping[str, np.ndarray],
    written: Sequence[str],
) -> Iterator[Trial]:
    config = tf.ConfigProto()
    config.CopyFrom(state.config)
    config.allow_soft_placement, config.log_device_placement = True, False
    rewrites = config.graph_options.rewrite_options
    if rewrites.auto_mixed_precision != rewrites.ON:
        # For one run, Grappler costs more than it saves.
        rewrites.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with contextlib.closing(tf.Session(graph=tf.Graph(), config=config)) as sess:
        with contextlib.closing(state.new_workers(sess, config)) as workers:
            replicas = Replicas(sess, workers, state.callbacks, state.sess.graph)
            replicas.store.devices = state.current_replicas().store.devices
            replicas.prepare(variables)
            yield Trial(state, replicas, inputs, before, written)
