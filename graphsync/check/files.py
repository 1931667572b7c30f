"""Keeps a script that is being checked from changing the user's files."""

from __future__ import annotations

import atexit
import functools
import inspect
import numbers
import os
import shutil
import tempfile
import traceback
from typing import Any

from graphsync import compat
from graphsync.check import own_work
from graphsync.compat import BaseSession, Method, tf
from graphsync.util import frames

skipped: dict[str, str] = {}  # The checkpoints that it would have written, and at which lines.
_is_training = False
_copies: dict[str, str] = {}  # For each file that the script has changed, what it sees instead.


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


def save(original: Method, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    step, path = given.get("global_step"), os.fsdecode(given["save_path"])
    if step is not None and not isinstance(step, numbers.Integral):
        with own_work.inside():
            step = tf.train.global_step(given["sess"], step)
    digits = compat.step_format(given["self"])
    return _note_skipped(path if step is None else f"{path}-{step:{digits}}")


def restore(original: Method, self: Any, sess: BaseSession, save_path: Any) -> None:
    if os.fspath(save_path or "") not in skipped:
        original(self, sess, save_path)


def save_objects(original: Method, self: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        return original(self, os.path.join(scratch_folder(), "objects"), *args, **kwargs)
    return _note_skipped(os.fsdecode(file_prefix))


def export(original: Method, self: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> Any:
    return os.fsencode(export_dir_base)


def never(original: Method, *args: Any, **kwargs: Any) -> None:
    return None


def in_scratch_folder(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Calls a function with a scratch folder in place of the one that is its second argument."""
    given = inspect.signature(original).bind(*args, **kwargs)
    given.arguments[list(given.signature.parameters)[1]] = _unused_path()
    return original(*given.args, **given.kwargs)


def delete_tree(original: Method, path: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for deleting a folder, which many scripts begin with."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
    caller = next(
        code.co_filename
        for code in codes
        if not frames.is_ours(code.co_filename) and code.co_name != "delete_recursively"
    )
    if own_work.is_inside() or not frames.is_users(caller) or "-packages" in caller:
        original(path, *args, **kwargs)


# Once training has begun, whatever the script writes may be weights. So it changes copies.


def protect(is_training: bool = True) -> None:
    global _is_training
    _is_training = is_training


def _is_protected() -> bool:
    return _is_training and not own_work.is_inside()


def _key(path: Any) -> str | None:
    is_path = isinstance(path, (str, bytes, os.PathLike))
    return os.path.abspath(os.fsdecode(path)) if is_path and _is_protected() else None


def _to_read(path: Any) -> Any:
    return _copies.get(_key(path) or "", path)


def _to_change(path: Any, keeps_contents: bool = True) -> Any:
    key = _key(path)
    if key is None or key.startswith(("/dev/", "/proc/")):
        return path
    if key not in _copies:
        copy = _unused_path()
        with own_work.inside():
            if os.path.isfile(key) and keeps_contents:
                shutil.copyfile(key, copy)
            elif os.path.isfile(key):
                open(copy, "w").close()
        _copies[key] = copy
    return _copies[key]


def _for_mode(path: Any, mode: Any) -> Any:
    if not set(str(mode)) & set("wax+"):
        return _to_read(path)
    return _to_change(path, keeps_contents="w" not in str(mode))


def open_file(original: Method, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener") and os.path.isdir(file):  # That is how tempfile makes its files.
        return original(file, mode, *args, **kwargs)
    path = _for_mode(file, mode)
    if path is not file:
        kwargs.pop("opener", None)  # That of an old pathlib would open the original.
    return original(path, mode, *args, **kwargs)


def open_object(
    original: Method, self: Any, name: Any, mode: Any = "r", *args: Any, **kwargs: Any
) -> Any:
    return original(self, _for_mode(name, mode), mode, *args, **kwargs)


def look(original: Method, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_to_read(path), *args, **kwargs)


def remove(original: Method, path: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is not None:  # The removal of a tree, which `delete_tree` has allowed.
        return original(path, **kwargs)
    original(_to_change(path, keeps_contents=False))


def rename(original: Method, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if not (_is_protected() and os.path.isdir(src)):
        original(_to_change(src), _to_change(dst, keeps_contents=False), *args, **kwargs)


def copy(original: Method, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    original(_to_read(src), _to_change(dst, keeps_contents=False), *args, **kwargs)
