"""Replaces a name in another library."""

from __future__ import annotations

import functools
from typing import Any, Callable


def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original, and then its arguments. A name that is gone raises."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, patched)
