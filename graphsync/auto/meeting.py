"""Collectives at places that the other workers may or may not reach.

A script may save by the clock, and so on different steps on different workers. An optional request
is then refused, and each worker goes on alone.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

import graphsync as gs
from graphsync.engine.request import OPTIONAL
from graphsync.ops.allgather import gather_objects
from graphsync.runtime import api


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


@contextlib.contextmanager
def inside() -> Iterator[None]:
    """For work of ours, or the chief's alone: what it calls is neither watched nor shared."""
    was_inside, _thread.is_inside = _thread.is_inside, True
    try:
        yield
    finally:
        _thread.is_inside = was_inside


def is_inside() -> bool:
    return _thread.is_inside


def can_meet() -> bool:
    """Other threads run by their own clocks."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not _thread.is_inside and gs.is_initialized()


def meet(topic: str, value: Any = None) -> list[Any] | None:
    """Every worker's value, if all come here before they wait for anything else."""
    if not can_meet():
        return None
    try:
        options = {"key": OPTIONAL + topic, "timeout_secs": float("inf")}
        return gather_objects(api.current().group, value, topic, **options)
    except gs.PeerFinishedError:
        return None
