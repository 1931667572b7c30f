"""Sizes that are known only when a step runs, as products of symbols.

A size is an int or a `Product`. Arithmetic whose result is neither gives None.
"""

from __future__ import annotations

import functools
from typing import Any, Iterable, Mapping

Size = Any
_GUESS = 16  # For estimates of work, where a size depends on the data.


class Product:
    """No tuple, as NumPy would take it apart."""

    __slots__ = ("factor", "symbols")

    def __init__(self, factor: int, symbols: tuple[str, ...]) -> None:
        self.factor, self.symbols = factor, symbols

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Product) and _parts(self) == _parts(other)

    def __hash__(self) -> int:
        return hash(_parts(self))

    def __repr__(self) -> str:
        return "*".join([str(self.factor), *self.symbols])


def symbol(name: str) -> Product:
    return Product(1, (name,))


ROWS = symbol("rows")  # The whole batch's. Each worker has a row, so there are at least two.


def _parts(size: Size) -> tuple[int, tuple[str, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Product) else (int(size), ())


def _make(factor: int, symbols: Iterable[str]) -> Size:
    ordered = tuple(sorted(symbols))
    return Product(factor, ordered) if factor and ordered else factor


def is_known(size: Size) -> bool:
    return isinstance(size, int)


def has_rows(size: Size) -> bool:
    return isinstance(size, Product) and "rows" in size.symbols


def exceeds_one(size: Size) -> bool:
    return size > 1 if is_known(size) else has_rows(size)


def times(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    (x, first), (y, second) = _parts(a), _parts(b)
    return _make(x * y, first + second)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(times, sizes, 1)


def divide(a: Size, b: Size) -> Size:
    """None unless it is sure to leave no remainder."""
    if a is None or b is None or b == 0:
        return None
    (x, first), (y, second) = _parts(a), _parts(b)
    left = list(first)
    for name in second:
        if name not in left:
            return None
        left.remove(name)
    return None if x % y else _make(x // y, left)


def is_multiple(size: Size, of: Size) -> bool:
    return divide(size, of) not in (None, 0)


def plus(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    (x, first), (y, second) = _parts(a), _parts(b)
    return _make(x + y, first if x else second) if first == second or not (x and y) else None


def estimate(size: Size, sample: Mapping[str, int]) -> int:
    factor, symbols = _parts(size)
    for name in symbols:
        factor *= sample.get(name, _GUESS)
    return abs(factor)
