"""Finds and restores the newest checkpoint, on the chief."""

from __future__ import annotations

import os
import uuid
from typing import Any

from graphsync.cluster import server
from graphsync.cluster.layout import Layout
from graphsync.ops.lowering.graph_state import state_of
from graphsync.util import tf_compat
from graphsync.util.errors import RunError, SetupError
from graphsync.util.tf_compat import tf


def restore_newest(layout: Layout, sess: Any, directory: str, saver: Any) -> str | None:
    """Returns its path, or None if the folder has no checkpoint yet."""
    index = os.path.join(directory, "checkpoint")
    if tf.io.gfile.exists(directory) and not tf.io.gfile.isdir(directory):
        raise SetupError(f"checkpoint_dir must be a folder, but {directory} is a file")
    if tf.io.gfile.exists(directory + ".index"):
        raise SetupError(f"{directory} is one checkpoint: checkpoint_dir must be its folder")
    _check_ps_sees(layout, directory, index)
    if not tf.io.gfile.exists(index):
        return None
    # tf.train.latest_checkpoint would answer None to damage, and training would start afresh.
    advice = "To resume from an older checkpoint, name it in the first line of " + index
    try:
        state = tf.train.get_checkpoint_state(directory)
    except ValueError:
        state = None
    if state is None:
        raise SetupError(f"cannot read {index}. {advice}")
    path = _locate(directory, state.model_checkpoint_path)
    saver = saver or default_saver(sess.graph)
    try:
        saver.restore(sess, path)
    except RunError:
        raise
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        text = getattr(error, "message", str(error)).split("Original stack trace")[0]
        lines = [line for line in text.splitlines() if line.strip() and line[0] not in " \t"]
        raise SetupError(f"cannot restore {path}: {' '.join(lines)[:1000]}\n{advice}") from error
    saver.recover_last_checkpoints(
        [_locate(directory, p) for p in state.all_model_checkpoint_paths]
    )
    return path


def _locate(directory: str, recorded: str) -> str:
    """The index holds absolute paths, which go stale when the folder is moved or copied."""
    nearby = os.path.join(directory, os.path.basename(recorded))
    return nearby if tf.io.gfile.exists(nearby + ".index") else recorded


def default_saver(graph: Any) -> Any:
    savers = graph.get_collection(tf.GraphKeys.SAVERS)
    if savers:
        return savers[0]
    key = ("saver", len(graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)))
    built = state_of(graph).built
    if key not in built:
        with tf_compat.unfinalized(graph):
            built[key] = tf.train.Saver(name="save_graphsync", sharded=True)
    return built[key]


def _check_ps_sees(layout: Layout, directory: str, index: str) -> None:
    """A Saver reads and writes on the tasks that hold the variables."""
    if not layout.ps:
        return
    probe = index
    if not tf.io.gfile.exists(index):
        probe = os.path.join(directory, f".graphsync-{uuid.uuid4().hex}")
        tf.io.gfile.makedirs(directory)
        with tf.io.gfile.GFile(probe, "w") as file:
            file.write(probe)
    try:
        with tf.io.gfile.GFile(probe, "rb") as file:
            expected = file.read()
        for task in layout.ps:
            with tf.Graph().as_default() as graph, tf.device(task.device):
                read = tf.io.read_file(probe)
            try:
                seen = server.open_session(layout, task, graph).run(read)
            except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError):
                seen = None
            if seen != expected:
                raise SetupError(
                    f"{layout.describe(task)} cannot see the chief's folder {directory}, and "
                    "would write its part of each checkpoint elsewhere. Use an absolute path on "
                    "a file system that they share."
                )
    finally:
        if probe != index:
            tf.io.gfile.remove(probe)
