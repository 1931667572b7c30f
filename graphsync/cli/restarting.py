"""Launches a job again and again: after a failure, and in an elastic job for another size."""

from __future__ import annotations

import collections
import math
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any, Callable, NamedTuple

from graphsync.cli import sizing, supervisor
from graphsync.cli.command import Commands
from graphsync.cli.daemons import HERE, LOST, Daemons, News
from graphsync.cli.messages import say
from graphsync.cluster import host_daemon
from graphsync.cluster.host_daemon import EXITED, FAILED, KILLED, LOST_PEER, SIGNALLED, STOPPED

_SETTLING_SECS = 0.2  # For news of a cause that another host's news of its effect has overtaken.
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


class Ending(NamedTuple):
    how: str
    host: str
    status: int


def cause_among(endings: list[Ending]) -> Ending:
    """mpirun kills the other tasks once one has ended, so later news is mostly of effects."""
    first = endings[0]
    if first.how in (EXITED, LOST_PEER):  # MPI itself may abort a task whose peer has gone.
        first = next((each for each in endings if each.how in (KILLED, FAILED)), first)
    first = next((each for each in endings if each.how == LOST), first)
    return first._replace(how=FAILED) if first.how == EXITED else first


def find_hosts(commands: Commands, processes: int) -> dict[str, int]:
    """Where mpirun puts the tasks if it is told nothing: under a scheduler, on several hosts."""
    code = "import os; os.write(1, ('<%s>' % os.uname().nodename).encode())"
    command = commands.for_program([sys.executable, "-I", "-c", code], processes, None)
    options: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with supervisor.start(command, commands.settings, **options) as process:
        supervisor.kill_if_running(process, 120)
        names = re.findall(r"<([\w.-]+)>", process.stdout.read().decode(errors="replace"))
    counts = collections.Counter(name for name in names if name != "stdout")
    return {HERE: processes} if set(counts) <= {socket.gethostname()} else dict(counts)


class Restarter:
    """`slots` gives the hosts that the job may use now. Unless it `names_hosts`, mpirun places."""

    def __init__(
        self,
        commands: Commands,
        limits: Limits,
        slots: Callable[[], dict[str, int]],
        names_hosts: bool,
    ) -> None:
        self.supervisor = supervisor.Supervisor(commands.mpirun)
        self._commands, self._limits, self._names_hosts = commands, limits, names_hosts
        self._discover, self._slots = slots, {}  # type: Any, dict[str, int]
        self._daemons = Daemons(commands)
        self._cooldowns = sizing.Cooldowns(*limits.cooldown_secs)
        self._counts: dict[str, int] = {}  # Of the present launch, or the last.
        self._number, self._is_running = -1, False
        self._unreachable: dict[str, int] | None = None  # The last list that was of no use.
        self._has_committed = False
        self._begin_launch()

    def _begin_launch(self) -> None:
        self._endings: list[Ending] = []
        self._gone, self._finished, self._target = 0, 0, self._counts
        self._has_trained = self._was_resized = False
        self._wanted_since = time.monotonic()

    def run(self) -> int:
        with self._daemons:
            restarts = failures = crashes = 0
            while True:
                if not self._wait_for_hosts():
                    return int(not self.supervisor.signalled)
                cause = self._launch()
                if cause.status == 0 or self.supervisor.has_caused(cause.status):
                    return cause.status
                if self._limits.is_elastic and cause.how == FAILED:
                    return cause.status
                if cause.how == STOPPED and self._was_resized:
                    continue
                restarts += 1
                failures, crashes = (0, 0) if self._has_trained else (failures, crashes)
                failures += 1
                crashes += cause.how == KILLED and cause.status not in _ANNOUNCED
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

    # Hosts.

    def _choose(self, among: Any, least: int) -> dict[str, int]:
        now = time.monotonic()
        barred, avoided = self._cooldowns.barred(now), self._cooldowns.avoided(now)
        if self._is_running:
            avoided -= set(self._counts)
        usable = {h: n for h, n in self._slots.items() if h in among and h not in barred}
        return sizing.choose(usable, list(self._counts), avoided, least, self._limits.most)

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
        holders = sizing.with_holders(self._counts, self._commits(), math.inf)
        for host in daemons.on.keys() - {*wanted, *holders}:
            daemons.close(host)

    def _commits(self) -> dict[str, Any]:
        return {host: each.commits for host, each in self._daemons.up().items()}

    def _take(self, news: News) -> None:
        host, kind, details = news
        if kind == LOST:
            reason, was_up = details
            say(f"{'lost' if was_up else 'cannot reach'} {host or 'this host'}: {reason}")
            if self._is_running and host in self._counts and self._limits.is_elastic:
                self._endings.append(Ending(LOST, host, 1))
            else:
                self._blame(host, False)
        elif kind in ("report", "gone") and details[0] == self._number:
            self._gone += kind == "gone"
            self._finished += not details[2]
            if details[2]:
                self._endings.append(Ending(details[1], host, details[2]))
        elif kind == "commits":
            self._has_trained |= details[1]
            self._has_committed = True

    def _blame(self, host: str, has_trained: bool) -> None:
        secs = self._cooldowns.note_failure(host, time.monotonic(), has_trained)
        if secs and self._limits.is_elastic:
            unless = ", unless the job needs it" * has_trained
            say(f"{host or 'this host'} keeps failing, and is left out for {secs:g} s{unless}")

    def _is_starting(self) -> bool:
        return not all(each.is_up for each in self._daemons.on.values())

    def _wait_for_hosts(self) -> bool:
        """Chooses those of the next launch. Returns False if it has given up."""
        limits, daemons, began = self._limits, self._daemons, time.monotonic()
        is_first = self._number < 0
        if not limits.is_elastic:  # The job can do without a daemon.
            self._counts = self._discover()
            for host in self._counts.keys() - daemons.on.keys() if sys.platform == "linux" else ():
                daemons.start(host)
            while self._is_starting() and not self.supervisor.signalled:
                self._listen()
            return not self.supervisor.signalled
        least, said = limits.first if is_first else limits.least, None
        while not self.supervisor.signalled:
            self._listen()
            counts, waited = self._choose(daemons.up(), least), time.monotonic() - began
            total = sum(counts.values())
            if total >= least and not (
                is_first and self._is_starting() and waited < _GATHERING_SECS
            ):
                self._counts = sizing.with_holders(counts, self._commits(), limits.most)
                return True
            text = f"there are slots for {total} of the {least} processes that the job needs"
            if waited > limits.timeout_secs:
                say(f"giving up after {limits.timeout_secs:g} s (--elastic-timeout): {text}")
                break
            if total < least and total != said and waited > (3 if self._is_starting() else 1):
                say(f"waiting for hosts, for up to {limits.timeout_secs - waited:.0f} s: {text}")
                said = total
        return False

    def _consider_resizing(self) -> None:
        """New hosts come in once they have imported TensorFlow, so that nobody waits for that."""
        up, limits = self._daemons.up(), self._limits
        ready = {h for h, each in up.items() if h in self._counts or not each.is_preloading}
        target = self._choose(ready, limits.least)
        if not self._slots.keys() & up.keys():  # More likely a word that is no host's name.
            if self._slots != self._unreachable and not self._is_starting():
                say("no host that the discovery script lists can be reached; the job goes on")
                self._unreachable = self._slots
            target = self._counts
        is_coming = any(host not in ready for host in self._daemons.on)
        if target == self._counts or not is_coming:
            self._wanted_since = time.monotonic()
        if is_coming and time.monotonic() - self._wanted_since < _GATHERING_SECS:
            target = self._target
        if (target != self._counts) != (self._target != self._counts):
            self._daemons.tell("resize", None if target == self._counts else self._number)
            self._was_resized = True
            if target != self._counts:
                when = "commit" if self._has_committed else "commit or restart"
                say(f"at its next {when}, the job moves to {_describe(target)}")
        self._target = target

    # One launch.

    def _launch(self) -> Ending:
        self._number += 1
        self._begin_launch()
        began = time.monotonic()
        counts, daemons = self._counts, self._daemons
        if self._limits.is_elastic:
            say(f"launching {_describe(counts)}")
        if self._has_committed and not any(self._commits().values()):
            say("no host that had the last commit is left: the job starts as if it were new")
        processes = sum(counts.values())
        numbers = [each.number for host, each in daemons.up().items() if host in counts]
        launch = host_daemon.Launch(self._number, processes, daemons.job, numbers)
        settings = {**self._commands.settings, host_daemon.VARIABLE: launch.encode()}
        command = self._commands.for_job(processes, counts if self._names_hosts else None)
        self._is_running, daemons.is_patient = True, not self._limits.is_elastic
        process = self.supervisor.launch(command, settings, self._watch)
        cause = self._end(process)
        self._is_running = False
        self._has_trained |= time.monotonic() - began > _PROGRESS_SECS
        for ending in dict.fromkeys(self._endings) if self._limits.is_elastic else ():
            if ending.how == LOST or (ending == cause and ending.how == KILLED):
                self._blame(ending.host, self._has_trained)
            elif ending.how == SIGNALLED:
                self._cooldowns.note_notice(ending.host, time.monotonic())
                cause = ending if cause.how == STOPPED else cause
        return cause

    def _watch(self) -> bool:
        self._listen()
        if self._limits.is_elastic and not self._endings:
            self._consider_resizing()
        # After a stop in good order, the chief may still be saving.
        return any(ending.how not in (STOPPED, SIGNALLED) for ending in self._endings)

    def _listen_until(self, is_done: Callable[[], bool], secs: float = math.inf) -> None:
        deadline = time.monotonic() + secs
        while not is_done() and time.monotonic() < deadline:
            self._listen()

    def _end(self, process: subprocess.Popen[bytes]) -> Ending:
        daemons, number = self._daemons, self._number
        daemons.is_patient = False

        def have_all(is_done: Callable[[Any], bool]) -> bool:
            return all(is_done(each) for host, each in daemons.up().items() if host in self._counts)

        if process.poll() != 0 and all(e.how in (EXITED, LOST_PEER) for e in self._endings[:1]):
            self._listen_until(lambda: False, _SETTLING_SECS)
        early, ping = list(self._endings), daemons.ping()
        self._listen_until(lambda: have_all(lambda each: each.answered >= ping))
        everyone = sum(self._counts.values())
        # mpirun's 0 alone says little: Open MPI can exit with it when it has lost a host.
        if process.poll() == 0 and (
            self._finished == everyone or not (self._limits.is_elastic or self._endings)
        ):
            return Ending(EXITED, HERE, 0)
        early = self._endings if process.poll() == 0 else early
        endings = early + [ending for ending in self._endings if ending.how == LOST]
        cause = cause_among(endings) if endings else Ending(LOST_PEER, HERE, 1)
        if not endings or cause.how == FAILED or self.supervisor.has_caused(cause.status):
            status = self.supervisor.wait(process)  # It has the last words to pass on.
            cause = cause._replace(status=status or cause.status)
        elif cause.how in (STOPPED, SIGNALLED):
            self._listen_until(lambda: self._gone >= everyone, supervisor.AFTER_FAILURE_SECS)
        daemons.tell("end", number)
        self._listen_until(lambda: have_all(lambda each: each.ended >= number))
        if self._counts.keys() - daemons.up().keys():  # Only mpirun can end the tasks there.
            process.terminate()
        if not self._limits.is_elastic and self._counts.keys() - daemons.up().keys():
            self.supervisor.wait(process)
        # It takes a second or two to clean up, which the next launch need not wait for.
        threading.Thread(target=supervisor.kill_if_running, args=(process, 5)).start()
        return cause


def _describe(counts: dict[str, int]) -> str:
    total, listing = sum(counts.values()), ", ".join(f"{h}:{n}" for h, n in counts.items() if h)
    return f"{total} process{'es' * (total != 1)}" + (f" on {listing}" if listing else "")
