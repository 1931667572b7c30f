"""The names of Horovod that the stand-in lacks, and what to use for each."""

from __future__ import annotations

from typing import NoReturn

_INSTEAD = {
    "spark ray": "Start the script with `graphsync run -n N --as-horovod`, or see graphsync.ray.",
    "callbacks": "They are in horovod.tensorflow.keras.",
}


class UnsupportedError(AttributeError, NotImplementedError):
    """An AttributeError, so that scripts which probe with `hasattr` get a plain no."""


def explanation(name: str) -> str:
    advice = next((text for names, text in _INSTEAD.items() if name in names.split()), None)
    advice = advice or "Use graphsync's own API; docs/horovod.md lists what the stand-in has."
    return f"graphsync.horovod has no {name}. {advice}"


def explain_absence(name: str) -> NoReturn:
    raise UnsupportedError(explanation(name))
