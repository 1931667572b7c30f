"""Marks what the checks do themselves, which is neither watched nor kept from its files."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


@contextlib.contextmanager
def inside() -> Iterator[None]:
    was_inside, _thread.is_inside = _thread.is_inside, True
    try:
        yield
    finally:
        _thread.is_inside = was_inside


def is_inside() -> bool:
    return _thread.is_inside
