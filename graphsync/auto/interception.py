"""Every name that `--auto` replaces in the script's process."""

from __future__ import annotations

import functools
import os
from typing import Any, Sequence

from graphsync import compat
from graphsync.auto import additions, settings
from graphsync.auto.chief import Chief
from graphsync.auto.sessions import SessionState
from graphsync.auto.settings import Settings
from graphsync.auto.workers import GroupWorkers
from graphsync.check import patches
from graphsync.cluster import gpus
from graphsync.compat import BaseSession, Graph, Method, RunCall, Tensor, tf
from graphsync.ops.lowering import extension
from graphsync.ops.lowering.operands import as_array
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
    original: Method,
    sess: BaseSession,
    target: str | bytes = "",
    graph: Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> None:
    has_valid_config = config is None or isinstance(config, tf.ConfigProto)
    has_valid_graph = graph is None or isinstance(graph, tf.Graph)
    if target or not (has_valid_config and has_valid_graph) or chief.is_serving:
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

    def new_workers(own: BaseSession, wanted: tf.ConfigProto) -> GroupWorkers:
        return GroupWorkers(chief.job.group, own, Settings.of(wanted, cards))

    used = tf.ConfigProto()
    used.CopyFrom(compat.config_of(sess))
    has_gpus = has_gpus and used.device_count.get("GPU", 1) > 0
    state = SessionState(sess, used, spare_pool, new_workers, has_gpus)
    state.holding = chief.new_holding(state)
    setattr(sess, _STATE, state)


def _close(chief: Chief, original: Method, sess: BaseSession) -> None:
    if hasattr(sess, _STATE):
        chief.close(getattr(sess, _STATE))
    original(sess)


def _run(chief: Chief, original: compat.Run) -> compat.Run:
    def run(call: RunCall) -> list[Any]:
        # A small step notices each microsecond that is spent here.
        state = getattr(call.sess, _STATE, None)
        if state is None:
            return original(call)
        fetch_set = state.by_ids.get((*map(id, call.fetches), *map(id, call.targets)))
        if fetch_set is None:
            older = _older_ends(state, call)
            if older is not None:
                values = run(call._replace(targets=older.targets, fetches=older.fetches))
                found = dict(zip([tensor.name for tensor in older.fetches], values))
                return _run_additions(call.sess, call.fetches, {**call.feeds_by_name(), **found})
            fetch_set = state.fetch_set(call.fetches, call.targets)
        if fetch_set.unwatched > 0:
            if sum([fed.nbytes for fed in call.feeds.values()]) > fetch_set.fed_bytes:
                fetch_set.unwatched = 0
        is_special = call.handle is not None or call.is_special_callable or state.is_finding_kernels
        if fetch_set.unwatched > 0 or is_special:
            fetch_set.unwatched = max(0, fetch_set.unwatched - 1)
            fetch_set.has_run_whole = True
            if state.replicas is not None:
                chief.catch_up(state, fetch_set)
            try:
                return original(call)
            finally:
                state.alone.add(fetch_set if call.handle is None else None)
        whole = functools.partial(original, call)
        return chief.run(state, fetch_set, call.feeds_by_name(), whole, call.asks_for_more())

    return run


def _older_ends(state: SessionState, call: RunCall) -> additions.Older | None:
    """The older ops to run in place of the call's, if the script has added to them before too."""
    if call.handle is not None or call.options is not None or call.is_special_callable:
        return None
    version, state.version = state.version, state.sess.graph.version
    older = additions.older_ends(call.fetches, call.targets, call.feeds_by_name(), version)
    if older is None:
        return None
    fetch_set = state.fetch_set(older.fetches, older.targets)
    fetch_set.additions += 1
    return older if fetch_set.additions > 1 else None


def _run_additions(
    sess: BaseSession, fetches: Sequence[Tensor], given: dict[str, Any]
) -> list[Any]:
    names = [tensor.name for tensor in fetches if tensor.name not in given]
    if names:
        run = extension.make_callable(sess, given, names)
        given.update(zip(names, compat.with_errors_of(sess, run, *map(as_array, given.values()))))
    return [given[tensor.name] for tensor in fetches]
