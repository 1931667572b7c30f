"""Every name that `--auto` replaces in the script's process."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

from graphsync import compat
from graphsync.auto.chief import Chief
from graphsync.auto.sessions import SessionState
from graphsync.check import patches
from graphsync.compat import BaseSession, tf

_STATE = "_graphsync_auto"


def install(chief: Chief) -> None:
    if chief.comparison is not None:
        patches.protect_files()
    compat.intercept_runs(functools.partial(_run, chief))
    compat.patch(BaseSession, "__init__", functools.partial(_open, chief))
    compat.patch(BaseSession, "close", functools.partial(_close, chief))
    if _shares_gpus(chief):
        compat.patch(type(os.environ), "__setitem__", functools.partial(_set_variable, chief))


def _shares_gpus(chief: Chief) -> bool:
    return chief.job.task_server.has_gpus and chief.job.task_server.local_size > 1


def _is_one_gpu(listing: str) -> bool:
    return listing.strip() not in ("", "-1") and "," not in listing


def _set_variable(chief: Chief, original: Any, self: Any, key: Any, value: Any) -> None:
    """The GPU that a script for one process names may be an executor's."""
    if not (self is os.environ and key == "CUDA_VISIBLE_DEVICES" and _is_one_gpu(value)):
        original(self, key, value)


def _open(
    chief: Chief, original: Any, sess: Any, target: Any = "", graph: Any = None, config: Any = None
) -> None:
    if target or not isinstance(config, (tf.ConfigProto, type(None))):
        return original(sess, target, graph, config)
    own, spare_pool = tf.ConfigProto(), -1  # That is the thread which calls.
    own.MergeFrom(
        config or tf.ConfigProto(allow_soft_placement=tf.config.get_soft_device_placement())
    )
    if chief.job.task_server.has_gpus:
        config = tf.ConfigProto.FromString(own.SerializeToString())
        if _shares_gpus(chief) and _is_one_gpu(config.gpu_options.visible_device_list):
            config.gpu_options.visible_device_list = ""
        # A run on two devices needs a pool, and the usual one may be full of ops that wait for it.
        pools, threads = config.session_inter_op_thread_pool, config.inter_op_parallelism_threads
        if not pools:
            pools.add(num_threads=max(0, threads), global_name=f"graphsync-script-{threads}")
        pools.add(num_threads=2, global_name="graphsync-draws")
        spare_pool = len(pools) - 1
    original(sess, target, graph, config)
    setattr(sess, _STATE, SessionState(sess, own, spare_pool))


def _close(chief: Chief, original: Any, sess: Any) -> None:
    if hasattr(sess, _STATE):
        chief.close(getattr(sess, _STATE))
    original(sess)


def _run(chief: Chief, original: Callable[..., Any]) -> Callable[..., Any]:
    def run(sess: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any) -> Any:
        """A small step notices each microsecond that is spent here."""
        state = getattr(sess, _STATE, None)
        if state is None:
            return original(sess, handle, targets, fetches, feeds, *rest)
        ends = state.by_ids.get((*map(id, fetches), *map(id, targets))) or state.ends(
            fetches, targets
        )
        if ends.unwatched > 0 or handle is not None or compat.asks_for_more(rest[0]):
            ends.unwatched -= 1
            if state.replicas is not None:
                chief.gather_slots(state, ends)
            try:
                return original(sess, handle, targets, fetches, feeds, *rest)
            finally:
                state.alone.add(ends if handle is None else None)
        whole = functools.partial(original, sess, handle, targets, fetches, feeds, *rest)
        return chief.run(state, ends, compat.feeds_by_name(feeds), whole)

    return run
