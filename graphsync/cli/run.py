"""Starts a script on several processes, through mpirun."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

from graphsync.cli import horovodrun, hosts, script, task
from graphsync.cli.messages import say
from graphsync.cluster import addresses, keys
from graphsync.cluster.mpirun import Mpirun, find_mpirun, unless_given
from graphsync.cluster.options import NUM_PS_VARIABLE
from graphsync.util.errors import SetupError

# These describe this machine or this login, and would mislead a task elsewhere.
_NOT_FORWARDED = re.compile(
    r"HOSTNAME|HOST|PWD|OLDPWD|SHLVL|_|DISPLAY|TMPDIR|(SSH|XDG|SLURM|OMPI|PMIX?|PRTE|HYDRA)_.*"
    r"|(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    rf"|{keys.VARIABLE}"  # Under MPI the job makes its own.
)
_AFTER_FAILURE_SECS = 10
_RELAYS = dict.fromkeys(
    ["OMPI_MCA_ess_base_forward_signals", "PRTE_MCA_ess_base_forward_signals"],
    ",".join(number.name for number in (*task.RELAYED_AS.values(), *task.WARNINGS)),
)


def _count(text: str) -> int:
    if not text.strip().isdigit():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        "-np",
        "--num-proc",
        dest="processes",
        type=_count,
        help="processes in all, the ps tasks included",
    )
    add("--num-ps", "--num_ps", type=_count, help="the default for init's num_ps")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", help="host[:slots],host[:slots],...")
    where("--hostfile", "-hostfile", help='a file with a line for each host: "host slots=4"')
    add(
        "--interface",
        "--network-interface",
        "--network-interfaces",
        help="the network interface, or network, that the hosts talk over",
    )
    add(
        "--log-dir",
        "--output-filename",
        help="write each task's output to a file of its own in this folder",
    )
    add("--no-tag", action="store_true", help="do not put the task's name in front of its output")
    add("--max-restarts", type=_count, default=0, help="relaunch a failed job this many times")
    add("-x", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for all tasks")
    add("--mpirun", help="the launcher, if not the one in this environment or on PATH")
    add("--mpi-arg", action="append", default=[], help="one more word for it: --mpi-arg=--verbose")
    add("--dry-run", action="store_true", help="print the command, and run nothing")
    horovodrun.add_arguments(parser)
    script.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    if args.check_build:
        return subprocess.call([sys.executable, "-m", "graphsync", "doctor"])
    mpirun = find_mpirun(args.mpirun)
    settings = {**horovodrun.translate(args, mpirun.vendor == "Open MPI"), **_settings(args)}
    with contextlib.ExitStack() as files:
        return _launch(args, mpirun, _command(args, mpirun, settings, files), settings)


def _launch(
    args: argparse.Namespace, mpirun: Mpirun, command: list[str], settings: dict[str, str]
) -> int:
    if args.dry_run:
        words = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
        print(" ".join(words + [shlex.quote(word) for word in command]))
        return 0
    if args.log_dir:
        say(f"the tasks' output is in {args.log_dir}")
    supervisor = _Supervisor(mpirun)
    status = supervisor.launch(command, settings)
    for restart in range(1, args.max_restarts + 1):
        if status == 0 or supervisor.has_caused(status) or args.check:
            break
        say(f"the job failed with status {status}; restart {restart} of {args.max_restarts}")
        status = supervisor.launch(command, settings)
    # A script may answer the signal by exiting with 0, and a scheduler would not run it again.
    # Under --auto the status is the script's own.
    return status or (0 if args.auto or not supervisor.signalled else 128 + supervisor.signalled)


def _settings(args: argparse.Namespace) -> dict[str, str]:
    """What the tasks' environment gains."""
    settings = {"PYTHONUNBUFFERED": "1"}
    if args.num_ps is not None:
        settings[NUM_PS_VARIABLE] = str(args.num_ps)
    if args.interface:
        settings[addresses.OVERRIDE] = args.interface
    for entry in args.x:
        name, has_value, value = entry.partition("=")
        if not name.isidentifier():
            raise SetupError(f"-x takes NAME or NAME=VALUE, not {entry!r}")
        if has_value or name in os.environ:
            settings[name] = value if has_value else os.environ[name]
        else:
            say(f"-x {name} does nothing, as it is not set")
    return {**settings, **script.settings(args, settings)}


def _command(
    args: argparse.Namespace, mpirun: Mpirun, settings: dict[str, str], files: contextlib.ExitStack
) -> list[str]:
    program = script.command(args)
    processes, flags = args.processes, []
    if args.hosts is not None or args.hostfile is not None:
        slots = (
            hosts.from_text(args.hosts) if args.hostfile is None else hosts.from_file(args.hostfile)
        )
        counts = hosts.spread(slots, processes)
        processes = sum(counts.values())
        flags = _host_flags(mpirun, counts, args, settings, files)
    if not processes:
        raise SetupError("say how many processes to start: graphsync run -n 4 train.py")
    num_ps = args.num_ps or 0
    if num_ps >= processes:
        raise SetupError(
            f"-n counts the ps tasks too: --num-ps {num_ps} needs -n {num_ps + 1} or more"
        )
    log_dir = os.path.abspath(os.path.expanduser(args.log_dir)) if args.log_dir else ""
    style = "auto" if args.auto else "plain" if args.no_tag else "tagged"
    if args.auto and num_ps:
        raise SetupError("--auto has no use for a ps: leave --num-ps out")
    words = [str(processes - num_ps), style, log_dir, *program]
    wrapper = [sys.executable, "-I", task.__file__, *map(task.encode, words)]
    if mpirun.vendor == "Open MPI" and int(mpirun.version.partition(".")[0] or 0) >= 5:
        flags += unless_given(args.mpi_arg, "--stream-buffering", "0")  # It would hold back a line.
    return [*mpirun.command(processes, args.mpi_arg), *flags, *args.mpi_arg, *wrapper]


def _host_flags(
    mpirun: Mpirun,
    counts: dict[str, int],
    args: argparse.Namespace,
    settings: dict[str, str],
    files: contextlib.ExitStack,
) -> list[str]:
    listing = ",".join(f"{host}:{count}" for host, count in counts.items())
    own = [
        name for name in os.environ if name.isidentifier() and not _NOT_FORWARDED.fullmatch(name)
    ]
    forwarded = sorted({*own, *settings})
    if mpirun.vendor != "Open MPI":  # By itself, MPICH would forward everything.
        # Intel's Hydra ignores the counts in -hosts, and obeys those in a file.
        file = tempfile.NamedTemporaryFile("w", prefix="graphsync-hosts-", delete=not args.dry_run)
        print(listing.replace(",", "\n"), file=files.enter_context(file), flush=True)
        return ["-machinefile", file.name, "-wdir", os.getcwd(), "-genvlist", ",".join(forwarded)]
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


class _Supervisor:
    """Runs the launcher, and passes signals on so that the job has time to save."""

    def __init__(self, mpirun: Mpirun) -> None:
        self.signalled = 0  # The first signal that has asked for the end.
        self._warnings: set[int] = set()
        self._mpirun = mpirun
        self._process: subprocess.Popen[bytes] | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *task.WARNINGS):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._forward)

    def has_caused(self, status: int) -> bool:
        return bool(self.signalled) or status - 128 in self._warnings

    def launch(self, command: list[str], settings: dict[str, str]) -> int:
        with tempfile.TemporaryDirectory(prefix="graphsync-") as folder:
            flag = os.path.join(folder, "failed")
            # In a session of its own, so that Ctrl-C reaches it only through us.
            self._process = process = subprocess.Popen(
                command,
                env={**os.environ, **_RELAYS, **settings, task.FAILURE_FLAG: flag},
                start_new_session=True,
                preexec_fn=lambda: task.end_with_parent(signal.SIGTERM),
            )
            if self.signalled:
                process.terminate()
            while process.poll() is None and not os.path.exists(flag):
                time.sleep(0.1)
        try:
            process.wait(_AFTER_FAILURE_SECS)
        except subprocess.TimeoutExpired:
            # It waits for a host that it cannot reach, for as long as TCP keeps trying.
            say("a task has failed and mpirun has not ended; killing it")
            os.killpg(process.pid, signal.SIGKILL)
        return task.shell_status(process.wait())

    def _forward(self, number: int, _: Any) -> None:
        if number in task.WARNINGS:
            self._warnings.add(number)
        else:
            is_first, self.signalled = not self.signalled, self.signalled or number
            number = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            if is_first and self._mpirun.vendor == "Open MPI":
                number = task.RELAYED_AS[number]
        if self._process is not None:
            self._process.send_signal(number)
