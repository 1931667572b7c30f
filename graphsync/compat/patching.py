"""Replaces a name in another library."""

from __future__ import annotations

import functools
from typing import Any, Callable

Method = Callable[..., Any]  # A function of another library's, or of the script's.


def patch(owner: object, name: str, replacement: Method) -> None:
    """Replaces `owner.name`. The replacement gets the original, and then its arguments.

    It raises AttributeError if the name is gone.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, patched)
