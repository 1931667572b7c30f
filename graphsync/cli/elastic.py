"""The options of a job that is launched again, with the spellings of horovodrun too."""

from __future__ import annotations

import argparse
import math
import os
import sys

from graphsync.cli.restarting import Limits
from graphsync.util.base_errors import SetupError


def count(text: str) -> int:
    if not text.strip().isdigit():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not text.strip().replace(".", "", 1).isdigit():
        raise argparse.ArgumentTypeError(f"needs a number of seconds, not {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("restarts, and elastic jobs").add_argument
    add("--max-restarts", "--reset-limit", type=count, help="relaunch a failed job so many times")
    add("--min-workers", "--min-np", "--min-num-proc", type=count, help="with fewer, the job waits")
    add("--max-workers", "--max-np", "--max-num-proc", type=count, help="it grows up to so many")
    add("--host-discovery-script", metavar="FILE", help="prints the hosts that it may use now")
    add("--slots-per-host", type=count, help="for a host whose line gives none; by default 1")
    add(
        "--elastic-timeout",
        type=_seconds,
        default=os.environ.get("HOROVOD_ELASTIC_TIMEOUT") or "600",
        metavar="SECONDS",
        help="how long it waits for enough hosts",
    )
    add(
        "--cooldown-range",
        "--blacklist-cooldown-range",
        type=_seconds,
        nargs=2,
        default=[10, 300],
        metavar=("LEAST", "MOST"),
        help="the seconds for which a host that keeps failing is left out",
    )


def is_elastic(args: argparse.Namespace) -> bool:
    given = args.min_workers, args.max_workers, args.host_discovery_script
    return any(value is not None for value in given)


def limits(args: argparse.Namespace) -> Limits:
    """The bounds on an elastic job's size and restarts, from the command line.

    As in horovodrun, -n is the size to wait for at first, and by default the least.
    """
    num_ps, cooldown = args.num_ps or 0, tuple(args.cooldown_range)
    if 0 in (args.min_workers, args.max_workers, args.slots_per_host):
        raise SetupError("--min-workers, --max-workers and --slots-per-host must be 1 or more")
    if not 0 < cooldown[0] <= cooldown[1]:
        raise SetupError("--cooldown-range takes the least seconds, above 0, and then the most")
    if is_elastic(args) and sys.platform != "linux":
        raise SetupError("an elastic job needs Linux. Use -n, with --max-restarts N.")
    least = args.min_workers + num_ps if args.min_workers else args.processes or 1 + num_ps
    most = args.max_workers + num_ps if args.max_workers else math.inf
    first = args.processes or least
    if not num_ps < least <= first <= most:
        raise SetupError(
            "the sizes must come in this order: --min-workers, -n less the ps tasks, --max-workers"
        )
    restarts = math.inf if args.max_restarts is None else args.max_restarts
    return Limits(first, least, most, is_elastic(args), restarts, args.elastic_timeout, cooldown)
