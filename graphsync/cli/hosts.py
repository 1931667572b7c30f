"""Reads lists of hosts, in the spellings of Open MPI, MPICH and Horovod."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Dict, Iterable, Optional

from graphsync.util.base_errors import SetupError

Slots = Dict[str, Optional[int]]

_ENTRY = re.compile(
    r"(?P<host>(\w[\w.-]*@)?\w[\w.-]*)"
    r"((\s*:\s*|\s+(slots|cpu|count)\s*=\s*|\s+)(?P<slots>\d+))?"
    r"(\s+max[-_]slots\s*=\s*(?P<most>\d+))?",
    re.IGNORECASE,
)


def from_text(text: str) -> Slots:
    if os.path.isfile(os.path.expanduser(text)):
        raise SetupError(
            f"-H takes names of hosts, and {text} is a file: use --hostfile {text}. For a host "
            f"of that name, give its slots: -H {text}:4"
        )
    return _read(("--hosts", entry) for entry in text.split(","))


def from_file(path: str) -> Slots:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read the hostfile {path}: {error.strerror}") from None
    return from_bytes(data, path)


def from_bytes(data: bytes, source: str, adds_repeats: bool = True) -> Slots:
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    lines = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").splitlines()
    entries = [(f"{source}, line {n}", line.split("#")[0]) for n, line in enumerate(lines, 1)]
    return _read(entries, adds_repeats)


def _read(entries: Iterable[tuple[str, str]], adds_repeats: bool = True) -> Slots:
    slots: Slots = {}
    for where, entry in entries:
        if not entry.strip():
            continue
        match = _ENTRY.fullmatch(entry.strip())
        if match is None:
            raise SetupError(
                f'{where}: write "host", "host:4" or "host slots=4", not {entry[:200]!r}'
            )
        user, at, name = match["host"].rpartition("@")
        if name.isdigit():
            raise SetupError(f'{where}: {name} is no host. A count follows a colon: "host:{name}"')
        stated = match["slots"] or match["most"]  # As in Open MPI.
        host, count = user + at + name.lower(), int(stated) if stated else None
        if host in slots and adds_repeats:  # Schedulers list a host once for each slot.
            count = sum(1 if part is None else part for part in (slots[host], count))
        slots[host] = count
    if not any(count != 0 for count in slots.values()):
        raise SetupError("the list of hosts has no host with a free slot")
    return slots


def spread(slots: Slots, processes: int | None) -> dict[str, int]:
    """Fills the given slots in order. Hosts that state none share the rest evenly."""
    if processes is None:
        processes = sum(1 if count is None else count for count in slots.values())
    counts, left = {}, processes
    for host, count in slots.items():
        counts[host] = min(count or 0, left)
        left -= counts[host]
    unstated = [host for host, count in slots.items() if count is None]
    if left and not unstated:
        raise SetupError(
            f"-n {processes} is more than the hosts' {processes - left} slots: add slots or hosts"
        )
    for place, host in enumerate(unstated):
        counts[host] = len(range(place, left, len(unstated)))
    return {host: count for host, count in counts.items() if count}
