"""Finds the user's code on a stack."""

from __future__ import annotations

import gc
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Iterable, Iterator

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_TENSORFLOW = tuple(
    f"{os.sep}{name}{os.sep}python{os.sep}"
    for name in ("tensorflow", "tensorflow_core", "tensorflow_estimator")
) + tuple(
    f"-packages{os.sep}{name}{os.sep}"
    for name in ("tensorflow_core", "tf_keras", "keras", "tf_slim")
)


def is_ours(path: str) -> bool:
    return path.startswith(_OURS)


def is_users(path: str) -> bool:
    is_standard = path.startswith(_STANDARD) and "-packages" not in path[len(_STANDARD) :]
    is_standard |= path.startswith("<frozen ")
    return not (is_standard or path.startswith(_OURS) or any(part in path for part in _TENSORFLOW))


def user_lines(frame: FrameType | None = None) -> Iterator[str]:
    """The user's lines in the stack, such as "train.py:41", from the innermost call outwards."""
    for entry, line in traceback.walk_stack(frame or sys._getframe(1)):
        path = entry.f_code.co_filename
        if "ag__" in entry.f_code.co_freevars:
            path, line = _before_autograph(entry, line)
        if is_users(path):
            yield f"{os.path.basename(path)}:{line}"


def here() -> str:
    return next(user_lines(), "no line of the script")


def line_of(op: Any) -> str:
    """The script's line that has built the op."""
    lines = [(frame[0], frame[1]) for frame in op.traceback if is_users(frame[0])]
    return f"{os.path.basename(lines[-1][0])}:{lines[-1][1]}" if lines else here()


def _before_autograph(frame: FrameType, line: int) -> tuple[str, int]:
    """The script's own file and line, for a line of the copy that a tf.function runs."""
    place = frame.f_code.co_filename, line
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code.co_name == "converted_call":
            origin = getattr(caller.f_locals.get("converted_f"), "ag_source_map", {}).get(place)
            return (origin.loc.filename, origin.loc.lineno) if origin else place
    return place


def label_call(kind: str, name: str | None = None) -> str:
    """Names a collective by the user's line that asks for it: `allreduce "loss" (train.py:41)`."""
    quoted = "" if name is None else f' "{name}"'
    return f"{kind}{quoted} ({here()})"


def callers(functions: Iterable[str]) -> Iterator[dict[str, Any]]:
    """The local variables of each running call of a function with one of these names."""
    names = set(functions)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name in names:
            yield frame.f_locals


def current_frames() -> dict[int, FrameType]:
    """Each thread's frame.

    In Python 3.11, a garbage collection inside that call can freeze the process.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def some_thread_is_in(file: str, functions: Iterable[str]) -> bool:
    innermost = [frame.f_code for frame in current_frames().values()]
    return any(code.co_filename.endswith(file) and code.co_name in functions for code in innermost)


def busy_threads() -> list[str]:
    """The names of the threads that are running the user's code."""
    stacks = current_frames()
    running = [thread for thread in threading.enumerate() if thread.ident in stacks]
    return [thread.name for thread in running if any(user_lines(stacks[thread.ident or 0]))]
