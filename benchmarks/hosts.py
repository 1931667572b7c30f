"""Times a step on 2 hosts of 2 workers each. The hosts are network namespaces, so it needs root."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import allreduce
import common

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import namespaces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    allreduce.add_arguments(
        parser, "graphsync;graphsync, mpi;Horovod", ["200 x 4096", "0.67 M in 6", "25.6 M in 161"]
    )
    args = parser.parse_args()
    if not namespaces.available():
        sys.exit(f"This benchmark {namespaces.REQUIREMENT}.")
    common.print_machine()
    with namespaces.Hosts(2) as hosts:
        run = [sys.executable, "-m", "graphsync", "run", "-n", "4", "-H", ",".join(hosts.addresses)]
        # Open MPI counts two ranks on each host, and would spin as if each had a core.
        environment = dict(hosts.mpi_environment, OMPI_MCA_mpi_yield_when_idle="1")
        samples = allreduce.compare(args, [*hosts.on(0), *run], 4, **environment)
    allreduce.summarize("2 hosts x 2 workers, ms a step", samples)


if __name__ == "__main__":
    main()
