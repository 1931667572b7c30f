"""Tells the peers how this worker has ended, and tells this worker how they have."""

from __future__ import annotations

import marshal
from typing import Sequence

from graphsync.engine import reports
from graphsync.engine.request import END_OF_TRAINING, START_OF_TRAINING, Request
from graphsync.transport.base import EXIT_STATUS_BYTES, Transport
from graphsync.util import errors
from graphsync.util.log import logger

# After this many OutOfRangeErrors in a row, the script is taken to be looping on them.
_MOST_REFUSALS = 20


class Endings:
    def __init__(self, transport: Transport, members: reports.Members) -> None:
        self.rounds = 0  # How many this worker has completed.
        self._transport, self._members = transport, members
        self._has_announced = False
        self._finished: Sequence[int] = ()
        self._refused: set[float] = set()  # The runs and calls since a collective last completed.

    def announce(self, error: errors.RunError) -> bool:
        """Tells the peers of this worker's end, once.

        Returns whether that was news of a failure.
        """
        if self._has_announced:
            return False
        self._has_announced, has_failed = True, not isinstance(error, errors.PeerFinishedError)
        if has_failed or not self._finished_peers():  # The first to finish is the one to name.
            reason = str(error).encode(errors="replace")[: EXIT_STATUS_BYTES - 64]
            status = marshal.dumps((self.rounds, reason if has_failed else None), 2)
            self._transport.announce(status, has_failed)
        return has_failed

    def check_for_failure(self, or_any_end: bool = False) -> None:
        for rank, _, reason in self._statuses():
            if reason is not None:
                raise errors.PeerFailedError(reason.decode(errors="ignore"))
            if or_any_end:
                raise errors.PeerFailedError(
                    f"{self._members.name([rank])} left in the middle of a collective"
                )

    def check_for_finish(self) -> None:
        ranks = self._finished_peers()
        if ranks:
            raise self.finished(ranks)

    def finished(self, ranks: Sequence[int], is_stopped: bool = False) -> errors.PeerFinishedError:
        if is_stopped:
            self._finished = ()  # Uneven data is not to blame.
            return errors.PeerFinishedError(f"a signal has stopped {self._members.name(ranks)}")
        self._finished = ranks
        return errors.PeerFinishedError(reports.finished(self._members.name(ranks)))

    def tell(self, request: Request, error: errors.RunError) -> errors.RunError:
        """The error for a request that a finished worker has left without a partner.

        Scripts and MonitoredSession take an OutOfRangeError for the end of their data, and say
        nothing. So the first is logged, and a script that keeps trying gets another type.
        """
        if request.key in (START_OF_TRAINING, END_OF_TRAINING) or request.is_prefetched:
            return error
        rank, finished = self._transport.rank, self._finished
        is_first = all(earlier in finished for earlier in range(rank))
        if finished and is_first and not self._refused and request.steps is not None:
            who, me = map(self._members.name, [finished, [rank]])
            logger.warning("graphsync: %s", reports.cut_short(who, me, request.steps))
        if len(self._refused) < _MOST_REFUSALS:
            self._refused.add(request.step_id or request.asked)
            if len(self._refused) < _MOST_REFUSALS:
                return error
            logger.error("graphsync: %s", reports.keeps_trying(error))
        return errors.PeerFailedError(reports.keeps_trying(error))

    def forget_refusals(self) -> None:
        self._refused.clear()

    def _statuses(self) -> list[tuple[int, int, bytes | None]]:
        """For each peer that has left: its rank, the rounds it completed, and why it failed."""
        found = []
        for rank, status in sorted(self._transport.exit_statuses().items()):
            rounds, reason = marshal.loads(status)
            found.append((rank, rounds, reason))
        return found

    def _finished_peers(self) -> list[int]:
        """The workers that left before the current round.

        One that completed it has done its part.
        """
        statuses = self._statuses()  # One may be new since they were searched for failures.
        return [rank for rank, rounds, why in statuses if why is None and rounds <= self.rounds]
