"""Launches a job again and again: after a failure, and in an elastic job for another size."""

from __future__ import annotations

import collections
import math
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any, Callable, NamedTuple

from graphsync.cli import sizing, supervisor
from graphsync.cli.command import Commands
from graphsync.cli.daemons import HERE, LOST, Daemons, News
from graphsync.cli.launch import IN_GOOD_ORDER, Ending, Launch
from graphsync.cli.messages import say
from graphsync.cluster import host_daemon
from graphsync.cluster.host_daemon import FAILED, KILLED, SIGNALLED, STOPPED

_GATHERING_SECS = 10  # How long a job waits for a further host whose daemon is starting.
_PROGRESS_SECS = 60  # A launch that lasts so long has trained, though it may make no commits.
_MOST_FAILURES, _MOST_CRASHES = 20, 4  # In a row, with no training between.
_ANNOUNCED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


class Limits(NamedTuple):
    """The first three count processes."""

    first: int
    least: int
    most: float
    is_elastic: bool
    restarts: float
    timeout_secs: float
    cooldown_secs: tuple[float, float]


def find_hosts(commands: Commands, processes: int) -> dict[str, int]:
    """Where mpirun puts the tasks if it is told nothing: under a scheduler, on several hosts."""
    code = "import os; os.write(1, ('<%s>' % os.uname().nodename).encode())"
    command = commands.for_program([sys.executable, "-I", "-c", code], processes, None)
    with tempfile.TemporaryFile() as output:
        process = supervisor.start(
            command, commands.settings, stdin=subprocess.DEVNULL, stdout=output
        )
        supervisor.kill_if_running(process, 120)
        output.seek(0)
        names = re.findall(r"<([\w.-]+)>", output.read().decode(errors="replace"))
    counts = collections.Counter(name for name in names if name != "stdout")
    return {HERE: processes} if set(counts) <= {socket.gethostname()} else dict(counts)


class Restarter:
    """Launches a job, and launches it again after a failure or a change of hosts.

    `slots` gives the hosts that the job may use now. Unless `names_hosts` is set, mpirun
    places the tasks.
    """

    def __init__(
        self,
        commands: Commands,
        limits: Limits,
        slots: Callable[[], dict[str, int]],
        names_hosts: bool,
    ) -> None:
        self.supervisor = supervisor.Supervisor(commands.mpirun)
        self._commands, self._limits, self._names_hosts = commands, limits, names_hosts
        self._discover = slots
        self._slots: dict[str, int] = {}
        self._daemons = Daemons(commands)
        self._cooldowns = sizing.Cooldowns(*limits.cooldown_secs)
        self._launch = Launch(-1, {}, self._daemons, self._listen)  # The present, or the last.
        self._target: dict[str, int] = {}  # What it is to move to.
        self._wanted_since = 0.0
        self._unreachable: dict[str, int] | None = None  # The last list that was of no use.
        self._has_committed = False

    def run(self) -> int:
        with self._daemons:
            restarts = failures = crashes = 0
            while True:
                counts = self._wait_for_hosts()
                if counts is None:
                    return 128 + self.supervisor.signalled if self.supervisor.signalled else 1
                cause = self._run(counts)
                if cause.status == 0 or self.supervisor.has_caused(cause.status):
                    return cause.status
                if self._limits.is_elastic and cause.how == FAILED:
                    return cause.status
                if cause.how == STOPPED and cause.status == host_daemon.RESIZED:
                    continue
                restarts += 1
                failures, crashes = (0, 0) if self._launch.has_trained else (failures, crashes)
                failures += 1
                if cause.how == KILLED and cause.status not in _ANNOUNCED:
                    crashes += 1
                if not self._may_restart(cause, restarts, failures, crashes):
                    return cause.status

    def _may_restart(self, cause: Ending, restarts: int, failures: int, crashes: int) -> bool:
        limit = self._limits.restarts
        if restarts > limit:
            return False
        if limit < math.inf:
            say(f"the job failed with status {cause.status}; restart {restarts} of {limit}")
        elif failures >= _MOST_FAILURES or crashes >= _MOST_CRASHES:
            say(f"giving up, as {failures} launches in a row have failed before they had trained")
            return False
        return True

    def _choose(self, among: Any, least: int) -> dict[str, int]:
        now = time.monotonic()
        barred, avoided = self._cooldowns.barred(now), self._cooldowns.avoided(now)
        usable = {h: n for h, n in self._slots.items() if h in among and h not in barred}
        return sizing.choose(usable, list(self._launch.counts), avoided, least, self._limits.most)

    def _listen(self) -> None:
        """Takes the news, and keeps a daemon on each host that is of use."""
        daemons = self._daemons
        for news in daemons.listen(0.05):
            self._take(news)
        if not self._limits.is_elastic:
            return
        self._slots = self._discover()
        wanted = self._choose(self._slots, self._limits.first)
        for host in wanted.keys() - daemons.on.keys():
            daemons.start(host)
        holders = sizing.with_holders(self._launch.counts, self._commits(), math.inf)
        for host in daemons.on.keys() - {*wanted, *holders}:
            daemons.close(host)

    def _commits(self) -> dict[str, Any]:
        return {host: each.commits for host, each in self._daemons.up().items()}

    def _take(self, news: News) -> None:
        launch, (host, kind, details) = self._launch, news
        self._has_committed |= kind == "commits"
        if kind == LOST:
            reason, was_up = details
            say(f"{'lost' if was_up else 'cannot reach'} {host or 'this host'}: {reason}")
            if not (launch.is_running and host in launch.counts and self._limits.is_elastic):
                return self._blame(host, False)
        launch.take(news)

    def _blame(self, host: str, has_trained: bool) -> None:
        secs = self._cooldowns.note_failure(host, time.monotonic(), has_trained)
        if secs and self._limits.is_elastic:
            unless = ", unless the job needs it" if has_trained else ""
            say(f"{host or 'this host'} keeps failing, and is left out for {secs:g} s{unless}")

    def _is_starting(self) -> bool:
        return not all(each.is_up for each in self._daemons.on.values())

    def _wait_for_hosts(self) -> dict[str, int] | None:
        """Each host's slots for the next launch, or None after a timeout or a signal."""
        limits, daemons, began = self._limits, self._daemons, time.monotonic()
        is_first = self._launch.number < 0
        if not limits.is_elastic:  # The job can do without a daemon.
            counts = self._discover()
            if sys.platform == "linux":
                for host in counts.keys() - daemons.on.keys():
                    daemons.start(host)
            while self._is_starting() and not self.supervisor.signalled:
                self._listen()
            return None if self.supervisor.signalled else counts
        least, said = limits.first if is_first else limits.least, None
        while not self.supervisor.signalled:
            self._listen()
            counts, waited = self._choose(daemons.up(), least), time.monotonic() - began
            total = sum(counts.values())
            is_gathering = is_first and self._is_starting() and waited < _GATHERING_SECS
            if total >= least and not is_gathering:
                return sizing.with_holders(counts, self._commits(), limits.most)
            text = f"there are slots for {total} of the {least} processes that the job needs"
            if waited > limits.timeout_secs:
                say(f"giving up after {limits.timeout_secs:g} s (--elastic-timeout): {text}")
                break
            if total < least and total != said and waited > (3 if self._is_starting() else 1):
                say(f"waiting for hosts, for up to {limits.timeout_secs - waited:.0f} s: {text}")
                said = total
        return None

    def _consider_resizing(self) -> None:
        """Stops the launch in good order if the job should move to other hosts.

        New hosts come in once they have imported TensorFlow, so that nobody waits for that.
        """
        up, limits, counts = self._daemons.up(), self._limits, self._launch.counts
        ready = {host for host, each in up.items() if host in counts or not each.is_preloading}
        target = sizing.with_holders(
            self._choose(ready, limits.least), self._commits(), limits.most
        )
        if not self._slots.keys() & up.keys():  # More likely a word that is no host's name.
            if self._slots != self._unreachable and not self._is_starting():
                say("no host that the discovery script lists can be reached; the job goes on")
                self._unreachable = self._slots
            target = counts
        is_coming = not ready.issuperset(self._daemons.on)
        if target == counts or not is_coming:
            self._wanted_since = time.monotonic()
        if is_coming and time.monotonic() - self._wanted_since < _GATHERING_SECS:
            target = self._target
        if (target != counts) != (self._target != counts):
            self._daemons.tell("resize", None if target == counts else self._launch.number)
            if target != counts:
                when = "commit" if self._has_committed else "commit or restart"
                say(f"at its next {when}, the job moves to {_describe(target)}")
        self._target = target

    def _run(self, counts: dict[str, int]) -> Ending:
        daemons, is_elastic, began = self._daemons, self._limits.is_elastic, time.monotonic()
        self._launch = launch = Launch(self._launch.number + 1, counts, daemons, self._listen)
        self._target, self._wanted_since = counts, began
        if is_elastic:
            say(f"launching {_describe(counts)}")
        if self._has_committed and not any(self._commits().values()):
            say("no host that had the last commit is left: the job starts as if it were new")
            self._has_committed = False
        numbers = [each.number for host, each in daemons.up().items() if host in counts]
        place = host_daemon.LaunchSpec(launch.number, launch.processes, daemons.job, numbers)
        settings = {**self._commands.settings, host_daemon.VARIABLE: place.encode()}
        command = self._commands.for_job(launch.processes, counts if self._names_hosts else None)
        launch.is_running, daemons.is_patient = True, not is_elastic
        process = self.supervisor.launch(command, settings, self._watch)
        daemons.is_patient = False
        cause = launch.end(process, self.supervisor, is_elastic)
        launch.is_running = False
        launch.has_trained |= time.monotonic() - began > _PROGRESS_SECS
        if is_elastic:
            for ending in dict.fromkeys(launch.endings):
                if ending.how == LOST or (ending == cause and ending.how == KILLED):
                    self._blame(ending.host, launch.has_trained)
                elif ending.how == SIGNALLED and cause.how in IN_GOOD_ORDER:
                    # A preemption notice. After a failure, the signal would have been mpirun's.
                    self._cooldowns.note_notice(ending.host, time.monotonic())
        return cause

    def _watch(self) -> bool:
        self._listen()
        if self._limits.is_elastic and not self._launch.endings:
            self._consider_resizing()
        return self._launch.is_over


def _describe(counts: dict[str, int]) -> str:
    total, listing = sum(counts.values()), ", ".join(f"{h}:{n}" for h, n in counts.items() if h)
    processes = "1 process" if total == 1 else f"{total} processes"
    return f"{processes} on {listing}" if listing else processes
