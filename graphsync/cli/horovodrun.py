"""The flags of `horovodrun` that `graphsync run` has under other names, or has no use for."""

from __future__ import annotations

import argparse
import os
import re
import shlex

from graphsync.cli.messages import say
from graphsync.cluster.options import TIMELINE_VARIABLE
from graphsync.util.base_errors import SetupError

_UNUSED_WITH_A_VALUE = """
    autotune-bayes-opt-max-samples autotune-gaussian-process-noise autotune-log-file
    autotune-steps-per-sample autotune-warmup-samples cache-capacity config-file cycle-time-ms
    fusion-threshold-mb gloo-timeout-seconds log-level num-nccl-streams
    stall-check-shutdown-time-seconds stall-check-warning-time-seconds start-timeout
    thread-affinity
""".split()
_UNUSED_SWITCHES = """
    autotune no-autotune disable-cache gloo hierarchical-allgather no-hierarchical-allgather
    hierarchical-allreduce no-hierarchical-allreduce jsrun log-hide-timestamp no-log-hide-timestamp
    log-with-timestamp log-without-timestamp mpi-threads-disable no-mpi-threads-disable
    prefix-output-with-timestamp stall-check no-stall-check timeline-mark-cycles
    no-timeline-mark-cycles torus-allreduce no-torus-allreduce verbose
""".split()


class _Note(argparse.Action):
    def __call__(
        self, parser: object, args: argparse.Namespace, _: object, flag: object = None
    ) -> None:
        args.unused = [*args.unused, flag]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*flags: str, **options: object) -> None:
        parser.add_argument(*flags, help=argparse.SUPPRESS, **options)  # type: ignore[arg-type]

    parser.set_defaults(unused=[])
    add("--timeline-filename")
    add("--mpi-args", "--binding-args", action="append", default=[], dest="mpi_words")
    add("--mpi", action="store_true")
    add("--tcp", action="store_true")
    add("-p", "--ssh-port", type=int)
    add("-i", "--ssh-identity-file")
    add("-cb", "--check-build", action="store_true")
    add(*(f"--{name}" for name in _UNUSED_WITH_A_VALUE), action=_Note)
    add("-prefix-timestamp", *(f"--{name}" for name in _UNUSED_SWITCHES), action=_Note, nargs=0)


def translate(args: argparse.Namespace, is_open_mpi: bool) -> dict[str, str]:
    """Adds to `args.mpi_arg`, and returns what the environment gains."""
    if args.unused:
        flags = ", ".join(dict.fromkeys(args.unused))
        say(f"ignoring {flags}, which graphsync has no use for")
    words = [word for text in args.mpi_words for word in shlex.split(text)]
    if is_open_mpi:  # Version 5 misreads the likes of -bind-to beside options with two dashes.
        words = [re.sub(r"^-[a-z][a-z-]{2,}$", r"-\g<0>", word) for word in words]
    args.mpi_arg = [*args.mpi_arg, *words]
    settings = {}
    if args.timeline_filename:
        settings[TIMELINE_VARIABLE] = os.path.abspath(args.timeline_filename)
    if args.tcp:
        settings.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="tcp,self", FI_PROVIDER="tcp")
    ssh = ["-p", str(args.ssh_port)] if args.ssh_port else []
    if args.ssh_identity_file:
        ssh += ["-i", args.ssh_identity_file]
    if any(len(word.split()) > 1 for word in ssh):
        raise SetupError(
            "mpirun cannot pass ssh a path with a space: name the key in ~/.ssh/config"
        )
    if ssh and is_open_mpi:
        settings["OMPI_MCA_plm_rsh_args"] = settings["PRTE_MCA_plm_ssh_args"] = " ".join(ssh)
    elif ssh:
        settings["HYDRA_LAUNCHER_EXTRA_ARGS"] = " ".join(ssh)
    return settings
