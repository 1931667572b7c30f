"""python -m graphsync.auto FLAGS SCRIPT ARGS..., or with -m MODULE ARGS... See `Flags`.

It imports TensorFlow only after the script has, which may set variables for it first.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
import traceback
from typing import Any, TextIO

import wrapt

from graphsync.auto import environment
from graphsync.auto.flags import Flags
from graphsync.util.scripts import run_script


def _take_standard_output(flags: Flags) -> TextIO:
    """If `graphsync plan` prints JSON there, the script's output has to go to standard error."""
    if flags.question is None or not flags.question.as_json:
        return sys.stdout
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return output


class _Joiner:
    """Joins the job as late as it can: when the script imports TensorFlow or graphsync."""

    def __init__(self, flags: Flags) -> None:
        self._flags, self._launchers = flags, environment.hide_launcher()
        self._import, self._has_begun = builtins.__import__, False
        self._process = os.getpid()
        self._owes_variables = False
        self._output = _take_standard_output(flags)
        self.chief: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python asks this before each import. All workers import TensorFlow at one time."""
        if name == "tensorflow":
            self._send_variables()

    def _send_variables(self) -> None:
        if self._owes_variables and os.getpid() == self._process:
            self._owes_variables = False
            environment.send_changes()

    def wait_for_tensorflow(self) -> None:
        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            if name.partition(".")[0] == "graphsync":  # It would be half imported in the hook.
                self.join()
            return self._import(name, *args, **kwargs)

        builtins.__import__ = self._importing = importing
        self._owes_variables = True
        sys.meta_path.insert(0, self)
        wrapt.register_post_import_hook(lambda _: self.join(), "tensorflow")

    def join(self) -> None:
        """Joins the job, once. On an executor it never returns."""
        if self._has_begun or os.getpid() != self._process:
            return
        self._has_begun = True
        self._send_variables()
        if builtins.__import__ is getattr(self, "_importing", None):
            builtins.__import__ = self._import
        try:
            joining = importlib.import_module("graphsync.auto.joining")
            self.chief = joining.join(self._launchers, self._flags, self._output)
        except Exception:  # The script might catch it, and MPI would wait for the others at exit.
            traceback.print_exc()
            os._exit(1)


def main() -> None:
    flags, words = Flags.decode(sys.argv[1]), sys.argv[2:]
    rank = environment.start_mpi()
    if rank:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # The chief's copy is enough.
        environment.receive_changes()
    joiner = _Joiner(flags)
    if rank == 0:
        joiner.wait_for_tensorflow()
    else:
        joiner.join()
    sys.meta_path.insert(0, environment.WithoutHorovod())
    try:
        run_script(words)
    finally:
        joiner.join()
        if joiner.chief is not None:
            joiner.chief.on_script_end(sys.exc_info()[1])


if __name__ == "__main__":
    main()
