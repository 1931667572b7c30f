"""Times a step on 2 hosts. They are network namespaces, so it needs root."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import allreduce
import common

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import namespaces

MODEL, GRADIENTS, ALONE = "transformer", "transformer's gradients", "barrier only"


def compare(args: argparse.Namespace, workers: int, gigabits: float | None, **env: str) -> Any:
    with namespaces.Hosts(2) as hosts:
        if gigabits:
            hosts.shape(gigabits)
        listing = ",".join(f"{address}:{workers}" for address in hosts.addresses)
        run = [*hosts.on(0), sys.executable, "-m", "graphsync", "run", "-H", listing]
        # Open MPI counts the ranks on each host, and would spin as if each had a core.
        env.update(hosts.mpi_environment, OMPI_MCA_mpi_yield_when_idle="1")
        samples = allreduce.compare(args, run, 2 * workers, **env)
    link = f", {gigabits:g} Gbit/s" if gigabits else ""
    return allreduce.summarize(f"2 hosts x {workers}{link}, ms a step", samples)


def show_overlap(args: argparse.Namespace, gigabits: float) -> None:
    """With one worker on each host, and a second thread to go on with the backward pass."""
    args.contenders, args.workloads = [ALONE, "graphsync", "Horovod"], [MODEL, GRADIENTS]
    table = compare(args, 1, gigabits, **{common.THREADS: "2"})
    alone = table.pop(ALONE)
    for name, row in table.items():
        shown, whole = row[MODEL] - alone[MODEL], row[GRADIENTS] - alone[GRADIENTS]
        print(f"{name}: {1 - shown / whole:.0%} of the communication is hidden.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    allreduce.add_arguments(
        parser,
        "graphsync;graphsync, no MPI;Horovod",
        ["200 x 4096", "0.67 M in 6", "25.6 M in 161"],
    )
    parser.add_argument(
        "--gigabits", type=float, nargs="+", help="show the overlap on links of these speeds"
    )
    args = parser.parse_args()
    if not namespaces.available():
        sys.exit(f"This benchmark {namespaces.REQUIREMENT}.")
    common.print_machine()
    for gigabits in args.gigabits or ():
        show_overlap(args, gigabits)
    if not args.gigabits:
        compare(args, 2, None)


if __name__ == "__main__":
    main()
