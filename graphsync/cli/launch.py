"""One run of mpirun in a job that may be launched again: why it has ended, and ending its rest."""

from __future__ import annotations

import math
import subprocess
import threading
import time
from typing import Any, Callable, NamedTuple

from graphsync.cli import supervisor
from graphsync.cli.daemons import HERE, LOST, Daemon, Daemons, News
from graphsync.cluster.host_daemon import EXITED, FAILED, KILLED, LOST_PEER, SIGNALLED, STOPPED

IN_GOOD_ORDER = (STOPPED, SIGNALLED)
_SETTLING_SECS = 0.2  # For news of a cause that another host's news of its effect has overtaken.


class Ending(NamedTuple):
    how: str
    host: str
    status: int


def cause_among(endings: list[Ending]) -> Ending:
    """The ending that caused the others.

    mpirun kills the other tasks once one has ended, so later news is mostly of effects.
    """
    first = endings[0]
    if first.how in (EXITED, LOST_PEER):  # MPI itself may abort a task whose peer has gone.
        first = next((each for each in endings if each.how in (KILLED, FAILED)), first)
    elif first.how == STOPPED:
        first = next((each for each in endings if each.how == SIGNALLED), first)
    first = next((each for each in endings if each.how == LOST), first)
    return first._replace(how=FAILED) if first.how == EXITED else first


class Launch:
    """One run of mpirun in a job that may be launched again.

    `listen` waits a moment for the daemons' news, and hands it to `take`.
    """

    def __init__(
        self, number: int, counts: dict[str, int], daemons: Daemons, listen: Callable[[], None]
    ) -> None:
        self.number, self.counts, self.processes = number, counts, sum(counts.values())
        self.endings: list[Ending] = []  # But for those with status 0.
        self.is_running, self.has_trained = False, False
        self._daemons, self._listen = daemons, listen
        self._gone = self._finished = 0

    def take(self, news: News) -> None:
        host, kind, details = news
        if kind == LOST:
            self.endings.append(Ending(LOST, host, 1))
        elif kind in ("report", "gone") and details[0] == self.number:
            _, how, status = details
            if kind == "gone":
                self._gone += 1
            if status:
                self.endings.append(Ending(how, host, status))
            else:
                self._finished += 1
        elif kind == "commits":
            self.has_trained |= details[1]

    @property
    def is_over(self) -> bool:
        """Whether the launch has ended.

        After a stop in good order, the chief may still be saving.
        """
        return any(ending.how not in IN_GOOD_ORDER for ending in self.endings)

    def end(
        self, process: subprocess.Popen[bytes], watcher: supervisor.Supervisor, is_elastic: bool
    ) -> Ending:
        """Ends the launch, once mpirun has ended or it `is_over`.

        Afterwards none of its tasks is left.
        """
        if process.poll() != 0 and all(e.how in (EXITED, LOST_PEER) for e in self.endings[:1]):
            self._listen_until(lambda: False, _SETTLING_SECS)
        early, ping = list(self.endings), self._daemons.ping()
        self._wait_for_daemons(lambda each: each.answered >= ping)
        if process.poll() == 0:  # That alone says little: Open MPI gives it when it loses a host.
            if self._finished == self.processes or not (is_elastic or self.endings):
                return Ending(EXITED, HERE, 0)
            early = self.endings
        endings = early + [ending for ending in self.endings if ending.how == LOST]
        cause = cause_among(endings) if endings else Ending(LOST_PEER, HERE, 1)
        if not endings or cause.how == FAILED or watcher.has_caused(cause.status):
            # mpirun has the last words to pass on.
            cause = cause._replace(status=watcher.wait(process) or cause.status)
        elif cause.how in IN_GOOD_ORDER:
            self._listen_until(lambda: self._gone >= self.processes, supervisor.AFTER_FAILURE_SECS)
        self._daemons.tell("end", self.number)
        self._wait_for_daemons(lambda each: each.ended >= self.number)
        if self.counts.keys() - self._daemons.up().keys():  # Only mpirun can end the tasks there.
            process.terminate()
            if not is_elastic:  # The next launch uses that host again.
                watcher.wait(process)
        # It takes a second or two to clean up, which the next launch need not wait for.
        threading.Thread(target=supervisor.kill_if_running, args=(process, 5)).start()
        return cause

    def _wait_for_daemons(self, is_done: Callable[[Daemon], bool]) -> None:
        """Waits until each daemon of the launch `is_done`. One that stays silent is soon lost."""
        up = self._daemons.up
        self._listen_until(lambda: all(is_done(d) for h, d in up().items() if h in self.counts))

    def _listen_until(self, is_done: Callable[[], Any], secs: float = math.inf) -> None:
        deadline = time.monotonic() + secs
        while not is_done() and time.monotonic() < deadline:
            self._listen()
