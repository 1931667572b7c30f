"""Finds and restores the newest checkpoint, on the chief."""

from __future__ import annotations

import os
import re
import uuid

from graphsync import compat
from graphsync.cluster import server
from graphsync.cluster.layout import Layout
from graphsync.compat import BaseSession, Graph, tf
from graphsync.ops.lowering.graph_state import state_of
from graphsync.util.errors import RunError, SetupError

_PATTERN = re.compile(r"[*?[\\]")
_NUMBERED = re.compile(r"(.*-(\d+))\.index")


def find_newest(directory: str) -> str | None:
    """The path of the newest checkpoint, or None if the folder has none yet.

    `tf.train.latest_checkpoint` answers None to damage too, and training would start afresh.
    """
    index = os.path.join(directory, "checkpoint")
    if tf.io.gfile.exists(directory) and not tf.io.gfile.isdir(directory):
        raise SetupError(f"checkpoint_dir must be a folder, but {directory} is a file")
    if tf.io.gfile.exists(directory + ".index"):
        raise SetupError(f"{directory} is one checkpoint: checkpoint_dir must be its folder")
    if not tf.io.gfile.exists(index):
        found = _checkpoints_in(directory)
        if found:
            raise SetupError(
                f"{directory} holds checkpoints, which training would overwrite, but no file "
                f"'checkpoint' that says which is the newest. To resume, write this line to "
                f'{index}:\n  model_checkpoint_path: "{found[-1]}"\nTo start afresh, use another '
                "folder."
            )
        return None
    if _PATTERN.search(directory):
        raise SetupError(
            f"TensorFlow takes the brackets, *, ? or \\ in {directory} for a file pattern, and "
            "would not find its checkpoints there. Rename the folder."
        )
    recorded = _read_index(directory).model_checkpoint_path
    path = _locate(directory, recorded)
    if path is None:
        raise SetupError(
            f"cannot restore {recorded}: {index} names it, but it is not in that folder, which "
            f"has {', '.join(_checkpoints_in(directory)[-5:]) or 'none'}.\n{_advice(directory)}"
        )
    return path


def check_tensorflow_finds(directory: str, newest: str) -> None:
    """Raises unless TensorFlow finds that checkpoint.

    An Estimator goes by the paths in the index.
    """
    found = tf.train.latest_checkpoint(directory)
    if found is None or not _is_same(found, newest):
        raise SetupError(
            f"{directory} has been moved or copied, and its index still names the old place. "
            f"To resume from its own checkpoint, make this the only line of its file "
            f"'checkpoint':\n  model_checkpoint_path: \"{os.path.basename(newest)}\""
        )


def restore_newest(
    layout: Layout, sess: BaseSession, directory: str, saver: tf.train.Saver
) -> str | None:
    """Restores the newest checkpoint and returns its path, or None if the folder has none yet."""
    path = find_newest(directory)
    _check_ps_sees(layout, directory, os.path.join(directory, "checkpoint"))
    if path is None:
        return None
    saver = saver or default_saver(sess.graph)
    try:
        saver.restore(sess, path)
    except RunError:
        raise
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        text = getattr(error, "message", str(error)).split("Original stack trace")[0]
        lines = [line for line in text.splitlines() if line.strip() and line[0] not in " \t"]
        raise SetupError(
            f"cannot restore {path}: {' '.join(lines)[:1000]}\n{_advice(directory)}"
        ) from error
    # The Saver deletes these as they grow old, so none may be another folder's.
    known = [_locate(directory, p) for p in _read_index(directory).all_model_checkpoint_paths]
    saver.recover_last_checkpoints(list(filter(None, known)))
    return path


def _advice(directory: str) -> str:
    index = os.path.join(directory, "checkpoint")
    return f"To resume from an older checkpoint, name it in the first line of {index}"


def _read_index(directory: str) -> tf.train.CheckpointState:
    try:
        state = tf.train.get_checkpoint_state(directory)
    except ValueError:
        state = None
    if state is None:
        index = os.path.join(directory, "checkpoint")
        raise SetupError(f"cannot read {index}. {_advice(directory)}")
    return state


def _checkpoints_in(directory: str) -> list[str]:
    """The checkpoints that are numbered by step, as a training run's are, with the newest last."""
    names = tf.io.gfile.listdir(directory) if tf.io.gfile.exists(directory) else []
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    return [match[1] for match in sorted(matches, key=lambda match: int(match[2]))]


def _locate(directory: str, recorded: str) -> str | None:
    """Where a checkpoint lies now.

    The index's paths go stale when the folder is moved or copied.
    """
    nearby = os.path.join(directory, os.path.basename(recorded))
    is_inside = os.path.realpath(recorded).startswith(os.path.join(os.path.realpath(directory), ""))
    paths = [recorded, nearby] if is_inside else [nearby]
    for path in paths:
        if tf.io.gfile.exists(path + ".index") or tf.io.gfile.exists(path):
            return path
    return None


def _is_same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


class _Savers(dict):
    """The Savers that have been added to a graph, by how many variables it then had."""


def default_saver(graph: Graph) -> tf.train.Saver:
    savers = graph.get_collection(tf.GraphKeys.SAVERS)
    if savers:
        return savers[0]
    key = len(graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES))
    built = state_of(graph).extra(_Savers)
    if key not in built:
        with compat.unfinalized(graph):
            built[key] = tf.train.Saver(name="save_graphsync", sharded=True)
    return built[key]


def _check_ps_sees(layout: Layout, directory: str, index: str) -> None:
    """Raises unless each ps sees the chief's folder: a Saver works where the variables are."""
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
