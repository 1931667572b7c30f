"""The part of a command line that says what each task is to run."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys

from graphsync.auto.flags import Flags
from graphsync.util import byte_sizes
from graphsync.util.base_errors import SetupError

_STAND_IN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "horovod", "stand_in")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--as-horovod", action="store_true", help="make graphsync answer imports of horovod")
    add("--auto", action="store_true", help="share the steps of an unedited script among workers")
    add("--always-split", action="store_true", help="with --auto: even where that is slower")
    add("--check", action="store_true", help="run a few steps, and report what is wrong")
    add_script_arguments(parser)


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory", metavar="SIZE", help="under --auto, the most that a worker may use: 12G")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def settings(args: argparse.Namespace, others: dict[str, str]) -> dict[str, str]:
    """What the script's environment gains, besides those `others`."""
    path = os.pathsep.join(filter(None, [_STAND_IN, {**os.environ, **others}.get("PYTHONPATH")]))
    return {"PYTHONPATH": path} if args.as_horovod or (args.check and not args.auto) else {}


def command(args: argparse.Namespace) -> list[str]:
    python, words = _split(args)
    if args.always_split and not args.auto:
        raise SetupError("--always-split is an option of --auto: add that")
    if args.memory is not None and not args.auto:
        raise SetupError("--memory is an option of --auto: add that")
    if args.auto and args.as_horovod:
        raise SetupError("a script for Horovod is distributed already: leave --auto out")
    if args.auto:
        return auto_command(args, Flags(args.always_split, args.check, memory_of(args)))
    if args.check:
        _refuse_other_than_a_script(words)
        return [*python, "-m", "graphsync.check", *words]
    return [*python, *words]


def memory_of(args: argparse.Namespace) -> int | None:
    return None if args.memory is None else byte_sizes.parse(args.memory, "--memory")


def auto_command(args: argparse.Namespace, flags: Flags) -> list[str]:
    python, words = _split(args)
    _refuse_other_than_a_script(words)
    return [*python, "-m", "graphsync.auto", flags.encode(), *words]


def _refuse_other_than_a_script(words: list[str]) -> None:
    if words[0].startswith("-") and words[0] != "-m":
        raise SetupError(f"--auto and --check need a script or -m MODULE, and not {words[0]}")


def _split(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The interpreter with its own flags, and what it is to run."""
    if args.module:
        return [sys.executable], ["-m", *args.module, *args.script]  # A "--" ends the first list.
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    count = 0
    if words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):  # A habit from mpirun.
        count = 1 + len(list(itertools.takewhile(re.compile("-[uBOEsS]+$").match, words[1:])))
    if not words[count:]:
        raise SetupError("name the script to run: graphsync run -n 4 train.py")
    if count:
        return words[:count], words[count:]
    if not os.path.exists(words[0]):
        raise SetupError(f"there is no script {words[0]!r} in {os.getcwd()}")
    return [sys.executable], [
        os.path.join(".", words[0]) if words[0][0] == "-" else words[0],
        *words[1:],
    ]
