"""python -m graphsync.check SCRIPT ARGS..., or with -m MODULE ARGS..."""

from __future__ import annotations

import functools
import sys

from graphsync import compat
from graphsync.check import checker, patches, runs
from graphsync.compat import tf
from graphsync.runtime import api
from graphsync.runtime.group import JobWide
from graphsync.util.scripts import run_script


def main() -> None:
    watching = checker.Checker()
    JobWide.checks_drift = False  # It would stop the job before the findings.
    compat.intercept_runs(functools.partial(runs.observed, watching))
    patches.protect_files()
    patches.replace(tf.GradientTape, "gradient", watching.tape_gradient)
    patches.replace(api, "shutdown", lambda _: watching.finish(None))
    try:
        run_script(sys.argv[1:])
    except BaseException as error:
        watching.finish(error)
    watching.finish(None)


if __name__ == "__main__":
    main()
