"""Checks this machine, and runs a small real job on each backend that it can use."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mpirun", help="the launcher, if not the one in this environment or on PATH"
    )
    parser.add_argument("--quick", action="store_true", help="skip the real jobs")


def execute(args: argparse.Namespace) -> int:
    from graphsync.cli.examination import examine  # It imports TensorFlow, unlike other commands.

    failures = 0
    for subject, text, fix in examine(args):
        print(f"{'FAIL' if fix else 'ok':<5} {subject:<14} {text}", flush=True)
        if fix:
            print(f"{'':<5} {'fix:':<14} {fix}", flush=True)
            failures += 1
    return 1 if failures else 0
