"""python -m graphsync.check SCRIPT ARGS..., or with -m MODULE ARGS..."""

from __future__ import annotations

import sys

from graphsync.check import checker, patches, runs
from graphsync.util.scripts import run_script


def main() -> None:
    runs.observer = watching = checker.Checker()
    patches.install(patches.FILES + patches.STEPS)
    try:
        run_script(sys.argv[1:])
    except BaseException as error:
        watching.finish(error)
    watching.finish(None)


if __name__ == "__main__":
    main()
