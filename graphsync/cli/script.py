"""The part of a command line that says what each task is to run."""

from __future__ import annotations

import argparse
import os
import re
import sys

from graphsync.util.errors import SetupError

_STAND_IN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "horovod", "stand_in")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--as-horovod", action="store_true", help="make graphsync answer imports of horovod")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def settings(args: argparse.Namespace, others: dict[str, str]) -> dict[str, str]:
    """What the script's environment gains, besides those `others`."""
    path = os.pathsep.join(filter(None, [_STAND_IN, {**os.environ, **others}.get("PYTHONPATH")]))
    return {"PYTHONPATH": path} if args.as_horovod else {}


def command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.script]  # A "--" ends the first list.
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise SetupError("name the script to run: graphsync run -n 4 train.py")
    if re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):  # A habit from mpirun.
        return words
    if not os.path.exists(words[0]):
        raise SetupError(f"there is no script {words[0]!r} in {os.getcwd()}")
    return [sys.executable, "--", *words]
