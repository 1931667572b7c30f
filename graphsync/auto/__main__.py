"""python -m graphsync.auto auto|check|auto,check SCRIPT ARGS..., or with -m MODULE ARGS..."""

from __future__ import annotations

import os
import runpy
import sys

import graphsync as gs
from graphsync.auto import check, patches, report, runs
from graphsync.auto.refusals import Refused
from graphsync.auto.watch import Guard


def _run_script(words: list[str]) -> None:
    """As Python itself would."""
    if words[0] == "-m":
        sys.argv[:] = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def start(is_auto: bool, is_check: bool) -> tuple[check.Checker | None, Guard | None]:
    if is_auto:
        gs.init()
    checker = check.Checker(is_auto) if is_check else None
    guard = Guard(stops=not is_check) if is_auto else None
    runs.observers[:] = filter(None, [checker, guard])
    patches.install(is_auto, is_check)
    return checker, guard


def main() -> None:
    modes, *words = sys.argv[1:]
    checker, guard = start("auto" in modes, "check" in modes)
    try:
        _run_script(words)
    except Refused as refusal:
        report.stop(str(refusal), 2)
    except BaseException as error:
        if checker is None:
            raise
        checker.finish(error)
    if checker is not None:
        checker.finish(None)
    elif guard is not None:
        guard.finish()


if __name__ == "__main__":
    main()
