"""Parses the command line."""

from __future__ import annotations

import argparse
import sys
from typing import Sequence

import graphsync
from graphsync.cli import doctor, execute, plan, run
from graphsync.util.base_errors import SetupError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graphsync", description=graphsync.__doc__)
    parser.add_argument("--version", action="version", version=graphsync.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in [("run", run), ("exec", execute), ("plan", plan), ("doctor", doctor)]:
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    args = parser.parse_args(argv)
    try:
        return args.execute(args)
    except SetupError as error:
        print(f"graphsync {args.command}: {error}", file=sys.stderr)
        return 2
