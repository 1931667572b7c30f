"""Notices that this process is ending, and whether it has failed.

Python has no one hook for that. `atexit` is told no status, runs only after all non-daemon
threads have ended, and does not run in the children of `multiprocessing`.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import multiprocessing.util
import os
import sys
import time
import traceback
from types import FrameType
from typing import Any, Callable, NoReturn

from graphsync.cluster import launcher, world

_CHIEFS_TURN_SECS = 5


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def stop_job(message: str, status: int = 1) -> NoReturn:
    """An exception would not do, as old scripts catch everything."""
    if launcher.is_later_rank():
        time.sleep(_CHIEFS_TURN_SECS)  # It has most likely found the same, and one copy is enough.
    print(f"graphsync: {message}", file=sys.stderr, flush=True)
    world.abort_launch(status)
    exit_now(status)


def _status_of(code: Any) -> int:
    return (code or 0) if code is None or isinstance(code, int) else 1


def _observe_exit_code(observer: Callable[[Any], None]) -> None:
    """Calls `observer` with the code of the SystemExit that ends the interpreter.

    Wrapping `sys.exit` would miss `raise SystemExit`, and absl's `sys.exit(main())`, which looks
    the function up before `main` runs. But the interpreter must read the exception's `code`, and
    is the only reader with no Python frame above it.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]
    slot = attributes["code"]

    def read(error: SystemExit) -> Any:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            observer(code)
        return code

    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _multiprocessing_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        frame = frame.f_back
    is_ours = frame is not None and frame.f_globals["__name__"] == "multiprocessing.process"
    return frame if is_ours else None


class ExitWatch:
    """Calls `on_failure(status, reason)` when the script fails, and `on_exit(status)` last."""

    def __init__(
        self, on_failure: Callable[[int, str], None], on_exit: Callable[[int], None]
    ) -> None:
        self._on_failure, self._on_exit = on_failure, on_exit
        self._pid = os.getpid()
        self._status = 0
        self._ended = False
        self._child_frame = _multiprocessing_frame()
        self._previous_hook = sys.excepthook
        sys.excepthook = self._excepthook
        _observe_exit_code(self._exiting)
        atexit.register(self._end)
        if self._child_frame is not None:
            multiprocessing.util.Finalize(None, self._end, exitpriority=-1)

    def _excepthook(self, kind: Any, error: BaseException, trace: Any) -> None:
        self._previous_hook(kind, error, trace)
        if not (hasattr(sys, "ps1") or sys.flags.inspect):
            self._raised(error)

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            self._exiting(error.code)
        else:
            summary = "".join(traceback.format_exception_only(type(error), error)).strip()
            self._failed(1, f"raised {summary}")

    def _exiting(self, code: Any) -> None:
        if _status_of(code):
            self._failed(_status_of(code), f"exited with {code!r}")

    def _failed(self, status: int, reason: str) -> None:
        if not self._status:
            self._status = status
            if os.getpid() == self._pid:
                self._on_failure(status, reason)

    def _end(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._child_frame is not None and os.getpid() == self._pid:
            # Up to Python 3.11 the exception is still in flight; later, the status is known.
            error = sys.exc_info()[1]
            if error is not None:
                self._raised(error)
            elif sys.version_info >= (3, 12):
                self._exiting(self._child_frame.f_locals.get("exitcode"))
        trace = getattr(sys, "last_traceback", None)
        if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1"):
            if trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy"):
                self._raised(sys.last_value or RuntimeError())  # The script replaced our hook.
        if os.getpid() == self._pid:
            self._on_exit(self._status)
        elif "mpi4py.MPI" in sys.modules:
            exit_now(self._status)  # A forked child must not finalize its parent's MPI.
