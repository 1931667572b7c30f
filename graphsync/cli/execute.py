"""Runs a script as one process of a job that srun, mpirun or an MPIJob has started."""

from __future__ import annotations

import argparse
import os

from graphsync.cli import script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    script.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    command = script.command(args)
    os.execvpe(command[0], command, {**os.environ, **script.settings(args, {})})
