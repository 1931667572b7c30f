"""Lets only the chief write checkpoints, summaries and exports; under `--check`, nobody."""

from __future__ import annotations

import atexit
import functools
import inspect
import numbers
import os
import shutil
import sys
import tempfile
from typing import Any, Callable

import graphsync as gs
from graphsync.auto import meeting, report
from graphsync.util import frames
from graphsync.util.tf_compat import tf

is_chief_only = False  # Under --auto.
is_dry = False  # Under --check.
skipped: dict[
    str, str
] = {}  # The checkpoints that a dry run would have written, and at which lines.
checks: list[Callable[[Any], None]] = []  # Of a Session's weights, before they are saved or lost.


def _may_write() -> bool:
    return not is_dry and gs.is_chief()


def _is_the_scripts_call() -> bool:
    return frames.is_users(sys._getframe(3).f_code.co_filename)


@functools.lru_cache(maxsize=None)
def scratch_folder() -> str:
    folder = tempfile.mkdtemp(prefix="graphsync-")
    atexit.register(remove_scratch_folder)
    return folder


def remove_scratch_folder() -> None:
    with meeting.inside():
        inspect.unwrap(shutil.rmtree)(scratch_folder(), ignore_errors=True)


def _by_the_chief(what: str, write: Callable[[], Any], own_result: Callable[[], Any]) -> Any:
    """The others get its result once it has written, or else work out their own."""
    if is_chief_only and meeting.can_meet():
        report.say(f"only the chief writes this {what}")
    with meeting.inside():
        result = write() if _may_write() else own_result()
    everyone = meeting.meet(what, result) if is_chief_only else None
    return result if everyone is None else everyone[0]


def _note_skipped(path: str) -> str:
    if is_dry:
        skipped[path] = report.here()
    return path


def save(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    sess, step, path = given["sess"], given.get("global_step"), os.fspath(given["save_path"])

    def own_path() -> str:
        number = (
            step
            if step is None or isinstance(step, numbers.Integral)
            else tf.train.global_step(sess, step)
        )
        digits = "08d" if getattr(given["self"], "_pad_step_number", False) else "d"
        return _note_skipped(
            os.fsdecode(path) if number is None else f"{os.fsdecode(path)}-{number:{digits}}"
        )

    for check in checks:
        check(sess)
    return _by_the_chief("checkpoint", functools.partial(original, *args, **kwargs), own_path)


def save_objects(original: Any, self: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        return original(
            self,
            file_prefix if _may_write() else os.path.join(scratch_folder(), "objects"),
            *args,
            **kwargs,
        )
    write = functools.partial(original, self, file_prefix, *args, **kwargs)
    return _by_the_chief("checkpoint", write, lambda: _note_skipped(os.fsdecode(file_prefix)))


def export(original: Any, self: Any, export_dir_base: Any, *args: Any, **kwargs: Any) -> Any:
    write = functools.partial(original, self, export_dir_base, *args, **kwargs)
    return _by_the_chief("export", write, lambda: os.fsencode(export_dir_base))


def on_the_writer(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if _may_write() else None


def in_scratch_folder(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For what takes a folder as its second argument."""
    given = inspect.signature(original).bind(*args, **kwargs)
    name = list(given.signature.parameters)[1]
    if is_chief_only:
        report.say(
            f"only the chief writes {'this export' if name == 'export_dir' else 'these summaries'}"
        )
    if not _may_write():
        if name != "export_dir" and not is_dry and not tf.is_tensor(given.arguments[name]):
            tf.io.gfile.makedirs(os.fspath(given.arguments[name]))  # The script may count on that.
        given.arguments[name] = os.path.join(tempfile.mkdtemp(dir=scratch_folder()), "unused")
    return original(*given.args, **given.kwargs)


def as_the_chief_sees_it(original: Any, *args: Any, **kwargs: Any) -> Any:
    """So that all workers resume, or none, whether or not they share the chief's files."""
    with meeting.inside():
        is_ours = gs.is_chief()
        result: Any = original(*args, **kwargs) if is_ours else None
    is_state = hasattr(result, "SerializeToString")
    everyone = meeting.meet(
        "newest checkpoint", (is_state, result.SerializeToString() if is_state else result)
    )
    if everyone is None or is_ours:
        with meeting.inside():
            return result if is_ours else original(*args, **kwargs)
    is_state, result = everyone[0]
    return (
        type(tf.train.generate_checkpoint_state_proto("", "-")).FromString(result)
        if is_state
        else result
    )


def make_folder(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Another worker may have made it since the script has looked."""
    try:
        original(path, *args, **kwargs)
    except FileExistsError:
        if not (os.path.isdir(path) and _is_the_scripts_call()):
            raise


def delete_tree(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Many scripts begin by emptying their folder. A late worker must not empty the chief's."""
    callers = [sys._getframe(depth).f_code for depth in (2, 3)]
    caller = callers[callers[0].co_name == "delete_recursively"]
    if (
        meeting.is_inside()
        or not frames.is_users(caller.co_filename)
        or "-packages" in caller.co_filename
    ):
        return original(path, *args, **kwargs)
    paths = None if is_dry else meeting.meet("deleting", os.fspath(path))
    if not is_dry and (gs.is_chief() or (paths is not None and paths[0] != os.fspath(path))):
        original(path, *args, **kwargs)
    if paths is not None:
        meeting.meet("deleted")
