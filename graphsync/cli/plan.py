"""Says what --auto would do with a script on 1, 2, 4... workers, without training it."""

from __future__ import annotations

import argparse
import os

from graphsync.auto.flags import Flags, Question
from graphsync.cli import elastic, script
from graphsync.util.base_errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="workers", type=elastic.count, required=True, help="the most workers")
    add("--cards", action="store_true", help="plan for GPUs with --memory each, on any machine")
    add("--json", action="store_true", help="print JSON; the script's output goes to stderr")
    script.add_script_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    if not args.workers:
        raise SetupError("-n must be 1 or more")
    if args.cards and args.memory is None:
        raise SetupError("--cards needs the size of a card: add --memory, such as --memory 80G")
    question = Question(args.workers, script.memory_of(args), args.cards, args.json)
    command = script.auto_command(args, Flags(question=question))
    os.execvp(command[0], command)
