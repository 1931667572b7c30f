"""Writes the command line of mpirun."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import tempfile
from typing import Mapping, Sequence

from graphsync.cli import script, task
from graphsync.cluster import addresses, keys
from graphsync.cluster.mpirun import Mpirun, unless_given
from graphsync.util.base_errors import SetupError

# These describe this machine or this login, and would mislead a task elsewhere.
_NOT_FORWARDED = re.compile(
    r"HOSTNAME|HOST|PWD|OLDPWD|SHLVL|_|DISPLAY|TMPDIR|(SSH|XDG|SLURM|OMPI|PMIX?|PRTE|HYDRA)_.*"
    r"|(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    rf"|{keys.VARIABLE}"  # Under MPI the job makes its own.
)


class Commands(contextlib.ExitStack):
    """Builds the mpirun commands of a job.

    `settings` are what the environment gains. With no `counts`, mpirun chooses the hosts.
    """

    def __init__(self, args: argparse.Namespace, mpirun: Mpirun, settings: dict[str, str]) -> None:
        super().__init__()
        self.mpirun, self.settings, self._args = mpirun, settings, args
        self._script = script.command(args)
        if args.auto and args.num_ps:
            raise SetupError("--auto has no use for a ps: leave --num-ps out")

    def for_job(self, processes: int, counts: Mapping[str, int] | None) -> list[str]:
        args, num_ps = self._args, self._args.num_ps or 0
        if num_ps >= processes:
            raise SetupError(
                f"-n counts the ps tasks too: --num-ps {num_ps} needs -n {num_ps + 1} or more"
            )
        log_dir = os.path.abspath(os.path.expanduser(args.log_dir)) if args.log_dir else ""
        style = "tagged"
        if args.auto:
            style = "auto"
        elif args.no_tag:
            style = "plain"
        words = [str(processes - num_ps), style, log_dir, *self._script]
        wrapper = [sys.executable, "-I", task.__file__, *map(task.encode, words)]
        return self.for_program(wrapper, processes, counts)

    def for_program(
        self, program: Sequence[str], processes: int, counts: Mapping[str, int] | None
    ) -> list[str]:
        mpirun, users = self.mpirun, self._args.mpi_arg
        flags = [] if counts is None else self._host_flags(counts)
        if mpirun.vendor == "Open MPI" and int(mpirun.version.partition(".")[0] or 0) >= 5:
            flags += unless_given(users, "--stream-buffering", "0")  # It would hold back a line.
        return [*mpirun.command(processes, users), *flags, *users, *program]

    def _host_flags(self, counts: Mapping[str, int]) -> list[str]:
        args, listing = self._args, ",".join(f"{host}:{count}" for host, count in counts.items())
        own = [n for n in os.environ if n.isidentifier() and not _NOT_FORWARDED.fullmatch(n)]
        forwarded = sorted({*own, *self.settings})
        if self.mpirun.vendor != "Open MPI":  # By itself, MPICH would forward everything.
            # Intel's Hydra ignores the counts in -hosts, and obeys those in a file.
            file = tempfile.NamedTemporaryFile("w", prefix="graphsync-hosts-", delete=False)
            with file:
                print(listing.replace(",", "\n"), file=file)
            if not args.dry_run:
                self.callback(os.remove, file.name)
            return [
                "-machinefile",
                file.name,
                "-wdir",
                os.getcwd(),
                "-genvlist",
                ",".join(forwarded),
            ]
        users = args.mpi_arg
        flags = ["--host", listing, *unless_given(users, "--map-by", "slot")]
        flags += unless_given(users, "--wdir", os.getcwd())
        if args.interface:
            flags += unless_given(users, "--mca", "btl_tcp_if_include", args.interface)
        elif len(counts) > 1 and not any("btl_tcp_if" in word for word in [*os.environ, *users]):
            # Open MPI hangs on a bridge that has the same address on every host.
            bridges = {i.name for i in addresses.my_interfaces() if addresses.is_host_only(i)}
            flags += ["--mca", "btl_tcp_if_exclude", ",".join(sorted(bridges | {"lo", "docker0"}))]
        return flags + [word for name in forwarded for word in ("-x", name)]
