"""Starts a script on several processes, through mpirun."""

from __future__ import annotations

import argparse
import math
import os
import shlex
import subprocess
import sys

from graphsync.cli import elastic, horovodrun, hosts, restarting, script, sizing, task
from graphsync.cli.command import Commands
from graphsync.cli.daemons import HERE
from graphsync.cli.discovery import Discovery
from graphsync.cli.messages import say
from graphsync.cli.supervisor import Supervisor
from graphsync.cli.task_count import TaskCount
from graphsync.cluster import addresses, host_daemon
from graphsync.cluster.mpirun import find_mpirun
from graphsync.cluster.options import NUM_PS_VARIABLE
from graphsync.util.base_errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        "-np",
        "--num-proc",
        dest="processes",
        type=elastic.count,
        help="processes in all, the ps tasks included",
    )
    add("--num-ps", "--num_ps", type=elastic.count, help="the default for init's num_ps")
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
    add("-x", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for all tasks")
    add("--mpirun", help="the launcher, if not the one in this environment or on PATH")
    add("--mpi-arg", action="append", default=[], help="one more word for it: --mpi-arg=--verbose")
    add("--dry-run", action="store_true", help="print the command, and run nothing")
    elastic.add_arguments(parser)
    horovodrun.add_arguments(parser)
    script.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    if args.check_build:
        return subprocess.call([sys.executable, "-m", "graphsync", "doctor"])
    mpirun = find_mpirun(args.mpirun)
    settings = {**horovodrun.translate(args, mpirun.vendor == "Open MPI"), **_settings(args)}
    os.environ.pop(host_daemon.VARIABLE, None)  # That of a job around this one.
    with Commands(args, mpirun, settings) as commands:
        is_once = args.dry_run or args.check or not (args.max_restarts or elastic.is_elastic(args))
        if args.log_dir and not args.dry_run:
            say(f"the tasks' output is in {args.log_dir}")
        status, signalled = (_launch_once if is_once else _keep_launching)(args, commands)
    # A script may answer the signal by exiting with 0, and a scheduler would not run it again.
    # Under --auto the status is the script's own.
    return status or (0 if args.auto or not signalled else 128 + signalled)


def _launch_once(args: argparse.Namespace, commands: Commands) -> tuple[int, int]:
    discovery = _discovery(args)
    if discovery is None:
        counts = _given_hosts(args)
    else:
        counts = sizing.choose(discovery.ask(), [], (), 0, elastic.limits(args).most)
    if not args.dry_run:
        commands.settings[task.COUNTED] = "1"
    command = commands.for_job(sum(counts.values()), None if HERE in counts else counts)
    if args.dry_run:
        words = [f"{name}={shlex.quote(value)}" for name, value in commands.settings.items()]
        print(" ".join(words + [shlex.quote(word) for word in command]))
        return 0, 0
    supervisor = Supervisor(commands.mpirun)
    with TaskCount() as count:
        status = supervisor.wait(supervisor.launch(command, commands.settings, stderr=count.pipe))
    if count.lost and not (status or supervisor.signalled):
        say(f"mpirun has ended, but {count.lost} task(s) have not: it has lost their host")
        status = 1
    return status, supervisor.signalled


def _keep_launching(args: argparse.Namespace, commands: Commands) -> tuple[int, int]:
    discovery = _discovery(args)
    commands.settings[host_daemon.VARIABLE] = ""  # So that it is forwarded.
    counts = {} if discovery else _given_hosts(args)
    names_hosts = HERE not in counts
    if counts:
        commands.for_job(sum(counts.values()), None)  # It refuses what it cannot launch.
    limits = elastic.limits(args)
    if not names_hosts:
        counts = restarting.find_hosts(commands, counts[HERE])
        names_hosts = limits.is_elastic and HERE not in counts
    found = commands.enter_context(discovery) if discovery else None
    restarter = restarting.Restarter(
        commands, limits, lambda: found.slots if found else counts, names_hosts
    )
    return restarter.run(), restarter.supervisor.signalled


def _discovery(args: argparse.Namespace) -> Discovery | None:
    if args.host_discovery_script is None:
        return None
    if args.hosts is not None or args.hostfile is not None:
        raise SetupError("--host-discovery-script lists the hosts: leave -H and --hostfile out")
    return Discovery(args.host_discovery_script, args.slots_per_host or 1)


def _given_hosts(args: argparse.Namespace) -> dict[str, int]:
    """The processes on each. An elastic job gets spare hosts too."""
    limits = elastic.limits(args) if elastic.is_elastic(args) else None
    processes = args.processes
    if limits is not None:
        processes = int(limits.most) if limits.most < math.inf else limits.first
    if args.hosts is None and args.hostfile is None:
        if not processes:
            raise SetupError("say how many processes to start: graphsync run -n 4 train.py")
        return {HERE: processes}
    slots = hosts.from_text(args.hosts) if args.hostfile is None else hosts.from_file(args.hostfile)
    slots = {host: args.slots_per_host if n is None else n for host, n in slots.items()}
    if limits is None:
        return hosts.spread(slots, processes)
    even = -(-processes // len(slots))
    slots = {host: even if n is None else n for host, n in slots.items()}
    hosts.spread(slots, limits.first)  # It refuses too few.
    counts = hosts.spread(slots, None)
    return sizing.choose(counts, [], (), 0, limits.most) if args.dry_run or args.check else counts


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
