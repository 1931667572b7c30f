"""Every name that `--auto` replaces in the script's process."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

from graphsync import compat
from graphsync.auto import additions, settings
from graphsync.auto.chief import Chief
from graphsync.auto.kept import as_array
from graphsync.auto.sessions import SessionState
from graphsync.auto.settings import Settings
from graphsync.auto.workers import GroupWorkers
from graphsync.check import patches
from graphsync.cluster import gpus
from graphsync.compat import BaseSession, tf
from graphsync.ops.lowering import extension
from graphsync.transport import cuda

_STATE = "_graphsync_auto"


def install(chief: Chief) -> None:
    if chief.protects_files:
        patches.protect_files()
    compat.intercept_runs(functools.partial(_run, chief))
    compat.check_wrapper_layout()
    compat.patch(BaseSession, "__init__", functools.partial(_open, chief))
    compat.patch(BaseSession, "close", functools.partial(_close, chief))
    server = chief.job.task_server
    if server.has_gpus and server.local_size > 1:
        compat.patch(type(os.environ), "__setitem__", settings.ignore_choice_of_one_card)


def _open(
    chief: Chief,
    original: Callable[..., Any],
    sess: BaseSession,
    target: Any = "",
    graph: Any = None,
    config: tf.ConfigProto | None = None,
) -> None:
    is_valid = isinstance(config, (tf.ConfigProto, type(None))) and isinstance(
        graph, (tf.Graph, type(None))
    )
    if target or not is_valid or chief.is_serving:
        return original(sess, target, graph, config)
    server, spare_pool = chief.job.task_server, -1  # That is the thread which calls.
    cards: list[int] = []
    has_gpus = server.has_gpus or (chief.size == 1 and gpus.usable() is not None)
    if has_gpus:
        own_graph = graph or tf.get_default_graph()
        config, cards = settings.with_own_card(config, own_graph, server.local_size > 1)
        # A run on two devices needs a pool, and the usual one may be full of ops that wait for it.
        pools, threads = config.session_inter_op_thread_pool, config.inter_op_parallelism_threads
        if not pools:
            pools.add(num_threads=max(0, threads), global_name=f"graphsync-script-{threads}")
        pools.add(num_threads=2, global_name="graphsync-draws")
        spare_pool = len(pools) - 1
        if chief.limit.given is not None and settings.physical_gpus():
            chief.limit.configure(config, cuda.largest_card_bytes())
    original(sess, target, graph, config)

    def new_workers(own: Any, wanted: tf.ConfigProto) -> GroupWorkers:
        return GroupWorkers(chief.job.group, own, Settings.of(wanted, cards))

    used = tf.ConfigProto()
    used.CopyFrom(compat.config_of(sess))
    has_gpus = has_gpus and used.device_count.get("GPU", 1) > 0
    state = SessionState(sess, used, spare_pool, new_workers, has_gpus)
    state.holding = chief.new_holding(state)
    setattr(sess, _STATE, state)


def _close(chief: Chief, original: Callable[..., Any], sess: BaseSession) -> None:
    if hasattr(sess, _STATE):
        chief.close(getattr(sess, _STATE))
    original(sess)


def _run(chief: Chief, original: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        sess: BaseSession, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
    ) -> Any:
        """A small step notices each microsecond that is spent here."""
        state = getattr(sess, _STATE, None)
        if state is None:
            return original(sess, handle, targets, fetches, feeds, *rest)
        fetch_set = state.by_ids.get((*map(id, fetches), *map(id, targets)))
        if fetch_set is None:
            is_plain = handle is None and rest[0] is None
            older = _older_fetch_set(state, fetches, targets, feeds) if is_plain else None
            if older is not None:
                values = run(sess, None, older.targets, older.fetches, feeds, *rest)
                given = dict(zip([tensor.name for tensor in older.fetches], values))
                return _run_additions(sess, fetches, {**compat.feeds_by_name(feeds), **given})
            fetch_set = state.fetch_set(fetches, targets)
        if (
            fetch_set.unwatched > 0
            and sum([fed.nbytes for fed in feeds.values()]) > fetch_set.fed_bytes
        ):
            fetch_set.unwatched = 0
        is_special = handle is not None or rest[0] is True or state.is_finding_kernels
        if fetch_set.unwatched > 0 or is_special:
            fetch_set.unwatched = max(0, fetch_set.unwatched - 1)
            fetch_set.has_run_whole = True
            if state.replicas is not None:
                chief.catch_up(state, fetch_set)
            try:
                return original(sess, handle, targets, fetches, feeds, *rest)
            finally:
                state.alone.add(fetch_set if handle is None else None)
        whole = functools.partial(original, sess, handle, targets, fetches, feeds, *rest)
        return chief.run(
            state, fetch_set, compat.feeds_by_name(feeds), whole, compat.asks_for_more(rest[0])
        )

    return run


def _older_fetch_set(
    state: SessionState, fetches: Any, targets: Any, feeds: Any
) -> additions.Older | None:
    """The older ops to run in place of these, if the script has added to them more than once."""
    version, state.version = state.version, state.sess.graph.version
    older = additions.older_ends(fetches, targets, compat.feeds_by_name(feeds), version)
    if older is None:
        return None
    fetch_set = state.fetch_set(older.fetches, older.targets)
    fetch_set.additions += 1
    return older if fetch_set.additions > 1 else None


def _run_additions(sess: BaseSession, fetches: Any, given: dict[str, Any]) -> list[Any]:
    names = [tensor.name for tensor in fetches if tensor.name not in given]
    if names:
        run = extension.make_callable(sess, given, names)
        given.update(zip(names, compat.with_errors_of(sess, run, *map(as_array, given.values()))))
    return [given[tensor.name] for tensor in fetches]
