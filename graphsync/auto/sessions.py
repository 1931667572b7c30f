"""Gives each of a script's Sessions its cores, its GPU, and the chief's variables."""

from __future__ import annotations

import os
import sys
from typing import Any, Sequence

import graphsync as gs
from graphsync.auto import files, meeting, refusals, report, runs
from graphsync.ops import variables
from graphsync.runtime import api
from graphsync.session import initialize
from graphsync.util.tf_compat import Variable, tf


def open_session(
    original: Any, self: Any, target: Any = "", graph: Any = None, config: Any = None
) -> None:
    is_ours = sys._getframe(3).f_globals["__name__"].startswith("graphsync")
    if target and not is_ours:
        refusals.refuse(f"its Session runs on {target!r}, so it is distributed already.")
    if not is_ours:
        config = tf.ConfigProto.FromString(config.SerializeToString() if config else b"")
        if _is_too_few(config.gpu_options.visible_device_list):
            config.gpu_options.visible_device_list = ""
        config = api.current().session_config(config, graph or tf.get_default_graph())
    original(self, target, graph, config)


def set_environment(original: Any, self: Any, key: Any, value: Any) -> None:
    if not (self is os.environ and key == "CUDA_VISIBLE_DEVICES" and _is_too_few(value)):
        original(self, key, value)


def _is_too_few(listing: str) -> bool:
    """A script for one process often names one GPU."""
    named = [entry for entry in listing.split(",") if entry.strip() not in ("", "-1")]
    if not (0 < len(named) < gs.local_size() and api.current().task_server.has_gpus):
        return False
    report.say(f"the choice of GPU {listing} is ignored, so that each worker gets its own")
    return True


def close_session(original: Any, self: Any) -> None:
    is_collected = sys._getframe(2).f_code.co_name == "__del__"
    if not (is_collected or getattr(self, "_closed", True) or sys.exc_info()[0]):
        for check in files.checks:
            check(self)
    original(self)


def timed_summary(original: Any, self: Any) -> None:
    """A Supervisor's thread runs by its own clock, and so cannot take part in a collective."""
    op = self._sv.summary_op
    if not runs.plan_of(op.graph, [op]).reductions:
        return original(self)
    report.say(
        "the Supervisor writes no timed summaries, as they show gradients", report.line_of(op.op)
    )


def restore(original: Any, self: Any, sess: Any, save_path: Any) -> None:
    """The chief reads the checkpoint for all, if all are here."""
    if os.fspath(save_path or "") in files.skipped:
        return None
    if not files.is_chief_only or sess is None or meeting.meet("restore") is None:
        return original(self, sess, save_path)
    failure = None
    with meeting.inside():
        try:
            original(self, sess, save_path) if gs.is_chief() else None
        except Exception as error:
            failure = error
        # Scripts catch these to fall back on an initializer, so every worker raises the same.
        message = getattr(failure, "message", str(failure))
        kind, message = gs.broadcast_object((failure and type(failure), message))
        if kind is not None:
            raise failure or (
                kind(None, None, message) if issubclass(kind, tf.errors.OpError) else kind(message)
            )
        graph = sess.graph
        loaded = runs.plan_of(
            graph, [graph.as_graph_element(self.saver_def.restore_op_name)]
        ).loaded
        copy_from_chief(sess, loaded, self)


def copy_from_chief(
    sess: Any, chosen: Sequence[Variable] | None, saver: Any = None, is_quiet: bool = False
) -> None:
    """By default, all that the chief has initialised. With a `saver`, its other objects too."""
    group = api.current().group
    if group.size() == 1:
        return
    with meeting.inside():
        if chosen is None:
            chosen = sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            missing = set(map(id, variables.uninitialized(sess, chosen)))
            chosen = [variable for variable in chosen if id(variable) not in missing]
        initialize.copy_variables(group, sess, chosen)
        if saver is not None:
            initialize.copy_saveables(group, sess, saver, was_restored=True)
    if not is_quiet:
        what = "restore" if saver else "initializer"
        report.say(f"every worker gets the chief's variables after this {what}")
