"""Runs programs/elastic_training.py as an elastic job, and does things to it."""

import collections
import contextlib
import os
import random
import re
import runpy
import signal
import tempfile
import time
from pathlib import Path

import namespaces
import numpy as np
import psutil
import support

from graphsync.cli import task
from graphsync.restarts import daemon, forkserver

PROGRAM = support.PROGRAMS / "elastic_training.py"
Start = collections.namedtuple("Start", "rank size pid step")


def commits_of(pids):
    """The mode of each commit that they hold. One may be replaced meanwhile, so it looks twice."""
    modes = set()
    for pid in pids * 2:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "graphsync-commit" in os.readlink(link):
                        modes.add(link.stat().st_mode & 0o777)
    return modes


def daemons_among(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found += [pid] * (psutil.Process(pid).cmdline()[1:3] == ["-m", daemon.__name__])
    return found


def tasks_among(pids):
    """The scripts and their wrappers, those that are still starting too."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error, AttributeError):
            process = psutil.Process(pid)
            words, parents = process.cmdline(), process.parent().cmdline()
            is_fork = forkserver.__name__ in words and words == parents
            found += [pid] * (is_fork or task.__file__ in words[:3] + parents[:3])
    return found


class Job(contextlib.ExitStack):
    """With `hosts`, `graphsync run` is on the first of them, and a script lists the others."""

    def __init__(self, how, *flags, steps=0, hosts=None, listed=None, env=None):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="an $elastic ")))
        self.hosts, env = hosts, dict(env or {})
        command = support.python("-m", "graphsync", "run", *flags)
        if listed is not None:
            self.script = self.folder / "hosts.sh"
            self.list(listed)
            command += ["--host-discovery-script", self.script]
        if hosts is not None:
            command = hosts.on(0) + command
            env.update(hosts.mpi_environment, OMPI_MCA_mpi_yield_when_idle="1")
        command += [PROGRAM, how, self.folder, steps]
        self.process = self.enter_context(support.Process(command, env))

    def discover_with(self, text):
        draft = self.folder / "draft"
        draft.write_text(text + "\n")
        draft.chmod(0o700)
        draft.replace(self.script)

    def list(self, lines):
        self.discover_with("\n".join(f"echo {line}" for line in lines))

    @property
    def starts(self):
        found = re.findall(r"start: (\d+) (\d+) (\d+) (\d+)\n", self.process.output)
        return [Start(*map(int, each)) for each in found]

    @property
    def steps(self):
        return list(map(int, re.findall(r"done: (\d+)\n", self.process.output)))

    def wait_until(self, is_done, timeout=120):
        deadline = time.monotonic() + timeout
        while not is_done():
            is_over = self.process.popen.poll() is not None or time.monotonic() > deadline
            assert not is_over, f"it has waited in vain:\n{self.told}"
            time.sleep(0.02)

    @property
    def told(self):
        return re.sub(r".*(done|draws): .*\n", "", self.process.output)[-12000:]

    def next_launch(self, size, steps=5):
        """Waits until one of that size has taken so many steps, and returns its workers."""
        known = getattr(self, "_known", 0)

        def has_started():
            return [each.size for each in self.starts[known:][-size:]] == [size] * size

        self.wait_until(has_started)
        self._known, workers = len(self.starts), sorted(self.starts[-size:])
        self.train(steps)
        return workers

    def train(self, steps):
        goal = len(self.steps) + steps
        self.wait_until(lambda: len(self.steps) >= goal)

    def kill_host(self, number):
        for pid in self.hosts.processes(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def finish(self):
        """Checks the result against one process's, and returns the number of steps."""
        for name in ("finish", "hurry"):
            (self.folder / name).touch()
        assert self.process.wait(240).status == 0, self.told
        with np.load(str(self.folder / "result.npz")) as result:
            for name, value in runpy.run_path(str(PROGRAM))["reference"](result["step"]).items():
                np.testing.assert_allclose(result[name], value, 1e-7, 1e-9, err_msg=self.told)
            return int(result["step"])


def kill_at_random(kills, seed, how="state", longest_pause=6.0):
    """Returns counts of what has happened. With "state", about half of the time is in commits."""
    chance, counts = random.Random(seed), collections.Counter()
    flags = "--min-workers 1 --max-workers 4 --cooldown-range 0.5 2".split()
    with namespaces.Hosts(4) as hosts:
        lines = {1: f"{hosts.addresses[1]}:2", 2: hosts.addresses[2], 3: hosts.addresses[3]}
        listed, env = {1, 2}, {"BALLAST": "1000000"}
        with Job(how, *flags, hosts=hosts, listed=map(lines.get, listed), env=env) as job:
            job.next_launch(3)
            pause = 0
            while counts["kills"] < kills:
                time.sleep(pause)
                pause = 0.05  # Until something has been done.
                assert job.process.popen.poll() is None, job.told
                number = chance.choice(sorted(lines))
                what = chance.choice(["worker", "worker", "notice", "any process", "host"])
                workers = {each.pid for each in job.starts[-4:]}
                # With every copy gone it would start afresh, which proves nothing.
                others = [hosts.processes(other) for other in listed - {number}]
                if not any(tasks_among(p) and commits_of(daemons_among(p)) for p in others):
                    what = what if what == "notice" else "worker"
                pids = hosts.processes(number)
                if what != "any process":
                    pids = tasks_among(pids) if what == "worker" else sorted(workers & {*pids})
                if number not in listed:
                    what, listed = "arrivals", listed | {number}
                elif what == "host":
                    listed.remove(number)
                    job.kill_host(number)
                elif pids:
                    with contextlib.suppress(ProcessLookupError):
                        how_hard = signal.SIGTERM if what == "notice" else signal.SIGKILL
                        os.kill(chance.choice(pids), how_hard)
                else:
                    continue
                pause = chance.uniform(0, longest_pause)
                job.list(map(lines.get, sorted(listed)))
                counts.update([what] + ["kills"] * (what != "arrivals"))
            counts["steps"] = job.finish()
            output = job.process.output
            counts["launches"] = output.count("graphsync run: launching")
            counts["launches that trained"] = sum(each.rank == 0 for each in job.starts)
            counts["times that all copies were lost"] = output.count("no host that had the last")
            for part in output.split("no host that had the last"):
                starts = list(map(int, re.findall(r"start: 0 \d+ \d+ (\d+)\n", part)))
                counts["resumes from an older commit"] += sum(np.diff(starts) < 0)
            counts["steps repeated"] = len(job.steps) - len(set(job.steps))
    return counts
