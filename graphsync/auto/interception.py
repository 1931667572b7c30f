"""Every name that `--auto` replaces in the script's process."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

import numpy as np

from graphsync.auto.chief import Chief
from graphsync.auto.sessions import SessionState
from graphsync.check import patches
from graphsync.util import tf_compat
from graphsync.util.tf_compat import BaseSession, tf

_STATE = "_graphsync_auto"


def install(chief: Chief) -> None:
    if chief.comparison is not None:
        patches.install(patches.FILES)
    tf_compat.wrap_session_run(functools.partial(_run, chief))
    for owner, name, replacement in [
        (BaseSession, "__init__", _open),
        (BaseSession, "close", _close),
        (BaseSession, "make_callable", _make_callable),
        (BaseSession, "_make_callable_from_options", _make_keras_callable),
        *[(type(os.environ), "__setitem__", _set_variable)] * _shares_gpus(chief),
    ]:
        setattr(owner, name, _calling(replacement, chief, getattr(owner, name)))


def _calling(replacement: Any, chief: Chief, original: Any) -> Any:
    return functools.wraps(original)(lambda *a, **k: replacement(chief, original, *a, **k))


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
        if ends.unwatched > 0 or handle is not None or tf_compat.asks_for_more(rest[0]):
            ends.unwatched -= 1
            try:
                return original(sess, handle, targets, fetches, feeds, *rest)
            finally:
                state.alone.add(ends if handle is None else None)
        whole = functools.partial(original, sess, handle, targets, fetches, feeds, *rest)
        return chief.run(state, ends, tf_compat.feeds_by_name(feeds), whole)

    return run


def _make_callable(
    chief: Chief,
    original: Any,
    sess: Any,
    fetches: Any,
    feed_list: Any = None,
    accept_options: bool = False,
) -> Any:
    """With feeds, TensorFlow's own goes through `run`. Without, it would go unseen."""
    own = original(sess, fetches, feed_list, accept_options)
    return functools.partial(sess.run, fetches, None) if feed_list is None else own


def _make_keras_callable(chief: Chief, original: Any, sess: Any, options: Any) -> Any:
    plain, find, state = (
        original(sess, options),
        sess.graph.as_graph_element,
        getattr(sess, _STATE, None),
    )
    if state is None:
        return plain
    connected = [find(pair.from_tensor).op for pair in options.tensor_connection]
    ends = state.ends(list(map(find, options.fetch)), [*map(find, options.target), *connected])
    names = [find(name).name for name in options.feed]
    is_plain = not connected and not options.run_options.ByteSize()

    def call(*values: Any, **kwargs: Any) -> Any:
        whole = functools.partial(plain, *values, **kwargs)
        if is_plain and ends.unwatched <= 0:
            return chief.run(state, ends, dict(zip(names, map(np.asarray, values))), whole)
        ends.unwatched -= 1
        try:
            return whole()
        finally:
            state.alone.add(ends)

    return call
