"""Reads and writes amounts of memory."""

from __future__ import annotations

import math
import re

from graphsync.util.base_errors import SetupError

_UNITS = "kmgt"
_LEAST = 1 << 20


def parse(text: str, option: str) -> int:
    """The bytes in a size such as "1500M". As in Slurm and Docker, each unit is a power of 1024."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(i?b?)\s*", text.lower())
    if match is None:
        raise SetupError(
            f"{option} takes a size with its unit, such as 1500M or 11.5GiB, not {text!r}"
        )
    nbytes = int(float(match.group(1)) * 1024 ** (1 + _UNITS.index(match.group(2))))
    if nbytes < _LEAST:
        raise SetupError(f"{option} {text} is too little for any job: give a size such as 1500M")
    return nbytes


def describe(nbytes: float) -> str:
    """A size for people to read, such as "3.1 GB"."""
    if nbytes >= 1 << 30:
        return f"{nbytes / 2**30:,.1f} GB"
    return f"{nbytes / 2**20:.0f} MB" if nbytes >= 1 << 20 else f"{nbytes / 2**10:.0f} kB"


def as_option(nbytes: float) -> str:
    """The size rounded up, in a form that `parse` reads."""
    if nbytes >= 1 << 30:
        return f"{math.ceil(nbytes / 2**30 * 10) / 10:g}G"
    return f"{math.ceil(nbytes / 2**20 / 10) * 10}M"
