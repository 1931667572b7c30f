"""Checks of arguments, and of switches in the environment."""

from __future__ import annotations

import numbers
import os
from typing import Sequence


def check_seconds(name: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, or None for no limit: got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, or None for no limit: got {value!r}")


def check_whole(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer: got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}: got {value}")
    return int(value)


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}: got {value!r}")


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")


def is_switched_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("0", "off", "no", "false")
