"""Stands between the launcher and one process of the user's script.

It is run by its path, and imports nothing that is slow, so it starts at once and stays small.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import threading
import urllib.parse
from typing import IO, Any

# Open MPI follows SIGTERM and SIGINT with SIGKILL a second later, but just relays these, which no
# script has a use for.
RELAYED_AS = {signal.SIGTERM: signal.SIGURG, signal.SIGINT: signal.SIGVTALRM}
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # Of a scheduler. They go to the script as they are.

# A file that a failed task creates for `graphsync run`, if that is on the same host.
FAILURE_FLAG = "GRAPHSYNC_FAILURE_FLAG"

# If that is set, a task marks its start and its success in its standard error. See task_count.py.
COUNTED = "GRAPHSYNC_COUNTED"
MARK = b"\x1egraphsync:"

RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK PMI_RANK PMIX_RANK MV2_COMM_WORLD_RANK PMI_ID PALS_RANKID".split()
)
_SET_PARENT_DEATH_SIGNAL = 1
_QUIET_SECS = 0.3


def encode(word: str) -> str:
    """Launchers act on words such as ":" and "--mca", even among the script's arguments."""
    return "+" + urllib.parse.quote(os.fsencode(word), safe="/=,@")


def _decode(word: str) -> str:
    return os.fsdecode(urllib.parse.unquote_to_bytes(word[1:]))


def end_with_parent(number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, number)


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _copy_tagged(source: IO[bytes], descriptor: int, tag: bytes) -> None:
    """Copies a task's output to `descriptor`, with `tag` before each line.

    A line is one write, so that the tasks' lines do not mix, unless it is slow to come.
    """
    rest, is_open = b"", False  # Whether the last line that has gone out has yet to end.
    with open(descriptor, "wb", closefd=False) as out:
        while True:
            is_quiet = bool(rest) and not select.select([source], [], [], _QUIET_SECS)[0]
            data = b"" if is_quiet else os.read(source.fileno(), 1 << 16)
            *lines, rest = re.split(rb"(?<=\n)|(?<=\r)(?=[^\n])", rest + data)
            if rest and not data:
                lines, rest = [*lines, rest], b""
            for line in lines:
                out.write(line if is_open else tag + line)
                is_open = not line.endswith((b"\n", b"\r"))
            if not (data or is_quiet):
                if is_open and tag:
                    out.write(b"\n")
                return
            out.flush()


def _mark(event: bytes, rank: int) -> None:
    """Tells the launcher of this task's event, on standard error.

    The mark is written twice, as mpirun may put another task's output into the middle of one.
    """
    os.write(2, 2 * (MARK + b"%s %d\n" % (event, rank)))


def _watched() -> Any:
    """This task's connection to the host's daemon, in a job that may be launched again."""
    if not os.environ.get("GRAPHSYNC_LAUNCH"):
        return None
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from graphsync.restarts import tasks

    return tasks.watched()


def main() -> int:
    workers, style, log_dir, *program = map(_decode, sys.argv[1:])
    rank = int(next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), 0))
    name = f"worker {rank}" if rank < int(workers) else f"ps {rank - int(workers)}"
    output: Any = subprocess.PIPE
    if log_dir:
        os.makedirs(log_dir, exist_ok=True)
        output = open(os.path.join(log_dir, name.replace(" ", "-") + ".log"), "ab")

    def prepare() -> None:
        end_with_parent(signal.SIGKILL)
        for relayed in RELAYED_AS.values():
            signal.signal(relayed, signal.SIG_IGN)

    # Launchers signal the whole process group, so the script gets those without our help.
    for number in (*RELAYED_AS, *WARNINGS):
        signal.signal(number, lambda *_: None)

    def start_afresh() -> Any:
        """The launcher may talk to MPI through a descriptor that we have inherited."""
        return subprocess.Popen(
            program, stdout=output, stderr=output, close_fds=False, preexec_fn=prepare
        )

    watched = _watched()
    is_counted = os.environ.pop(COUNTED, None)
    if is_counted:
        _mark(b"started", rank)
    script = start_afresh() if watched is None else watched.start(program, output, start_afresh)
    for number, relayed in RELAYED_AS.items():
        signal.signal(relayed, lambda *_, number=number: script.send_signal(number))
    tag = f"[{name}] ".encode() if style == "tagged" else b""
    copiers = [
        threading.Thread(target=_copy_tagged, args=(pipe, fd, tag), daemon=True)
        for fd, pipe in [(1, script.stdout), (2, script.stderr)]
        if pipe is not None
    ]
    for copier in copiers:
        copier.start()
    status = script.wait()
    is_news = watched is None or watched.report(status)
    if status and watched is None:
        with contextlib.suppress(KeyError, OSError):
            open(os.environ[FAILURE_FLAG], "w").close()
    for copier in copiers:
        copier.join(2)  # A child of the script may still hold the pipe.
    if is_counted and not status:
        _mark(b"succeeded", rank)
    is_own = status > 0 and style == "auto" and rank == 0  # The script's own status.
    if status and is_news and not is_own:
        how = f"exited with status {status}"
        with contextlib.suppress(ValueError):
            how = f"was killed by {signal.Signals(-status).name}"
        where = f"; see {output.name}" if log_dir else ""
        os.write(2, os.fsencode(f"graphsync run: {name} {how} on {os.uname().nodename}{where}\n"))
    return 0 if watched and watched.has_made_way else shell_status(status)  # Or mpirun complains.


if __name__ == "__main__":
    os._exit(main())
