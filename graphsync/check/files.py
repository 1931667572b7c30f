"""Keeps a script that is being checked from changing the user's files."""

from __future__ import annotations

import atexit
import functools
import inspect
import numbers
import os
import shutil
import sys
import tempfile
from typing import Any

from graphsync.check import own_work
from graphsync.util import frames
from graphsync.util.tf_compat import tf

skipped: dict[str, str] = {}  # The checkpoints that it would have written, and at which lines.
_is_training = False


@functools.lru_cache(maxsize=None)
def scratch_folder() -> str:
    folder = tempfile.mkdtemp(prefix="graphsync-")
    atexit.register(remove_scratch_folder)
    return folder


def remove_scratch_folder() -> None:
    with own_work.inside():
        inspect.unwrap(shutil.rmtree)(scratch_folder(), ignore_errors=True)


def _unused_path() -> str:
    with own_work.inside():
        return os.path.join(tempfile.mkdtemp(dir=scratch_folder()), "unused")


def _note_skipped(path: str) -> str:
    skipped[path] = frames.here()
    return path


def save(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    step, path = given.get("global_step"), os.fsdecode(given["save_path"])
    if step is not None and not isinstance(step, numbers.Integral):
        with own_work.inside():
            step = tf.train.global_step(given["sess"], step)
    digits = "08d" if getattr(given["self"], "_pad_step_number", False) else "d"
    return _note_skipped(path if step is None else f"{path}-{step:{digits}}")


def restore(original: Any, self: Any, sess: Any, save_path: Any) -> None:
    if os.fspath(save_path or "") not in skipped:
        original(self, sess, save_path)


def save_objects(original: Any, self: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        return original(self, os.path.join(scratch_folder(), "objects"), *args, **kwargs)
    return _note_skipped(os.fsdecode(file_prefix))


def export(original: Any, self: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> Any:
    return os.fsencode(export_dir_base)


def never(original: Any, *args: Any, **kwargs: Any) -> None:
    return None


def in_scratch_folder(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For what takes a folder as its second argument."""
    given = inspect.signature(original).bind(*args, **kwargs)
    given.arguments[list(given.signature.parameters)[1]] = _unused_path()
    return original(*given.args, **given.kwargs)


def delete_tree(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Many scripts begin by emptying their folder."""
    callers = [sys._getframe(depth).f_code for depth in (2, 3)]
    caller = callers[callers[0].co_name == "delete_recursively"].co_filename
    if own_work.is_inside() or not frames.is_users(caller) or "-packages" in caller:
        original(path, *args, **kwargs)


# Once training has begun, whatever the script writes may be weights.


def protect(is_training: bool = True) -> None:
    global _is_training
    _is_training = is_training


def _is_protected() -> bool:
    return _is_training and not own_work.is_inside()


def _elsewhere(path: Any, mode: Any) -> Any:
    is_write = not isinstance(path, int) and set(str(mode)) & set("wax+")
    return _unused_path() if is_write and _is_protected() else path


def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    return original(_elsewhere(file, mode), mode, *args, **kwargs)


def open_hdf5(
    original: Any, self: Any, name: Any, mode: Any = "r", *args: Any, **kwargs: Any
) -> Any:
    return original(self, _elsewhere(name, mode), mode, *args, **kwargs)


def open_gfile(
    original: Any, self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    return original(self, _elsewhere(name, mode), mode, *args, **kwargs)


def unless_training(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if _is_protected() else original(*args, **kwargs)
