"""Sizes as products of named factors, such as `2 * rows * length`.

A size is an int or a `Product`. Two sizes compare equal only if they are equal in every run. A
result that is no product gets a new name, which is the same whenever the operands are.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from typing import Any, Callable, Iterable, Mapping, Union

_serials = itertools.count()
USUAL_SIZE = 16


class Symbol:
    """A named integer, which is known only when the step runs."""

    def __init__(
        self,
        name: str,
        least: int | None = 0,
        sample: int = USUAL_SIZE,
        is_given: bool = False,
        is_in_loop: bool = False,
    ) -> None:
        self.name, self.serial = name, next(_serials)
        self.least = least  # Its lowest possible value, or None if it may be negative.
        self.sample = sample  # A typical value, for estimates of cost.
        self.is_given = is_given  # The step's inputs tell it before the step begins.
        self.is_in_loop = is_in_loop  # It may be another number in each turn.
        self.guess: Guess | None = None  # Its likely value, if it is not given.


class Product:
    """An int times some symbols. Equal products are one object, so `==` compares identity."""

    __slots__ = ("__weakref__", "coefficient", "symbols")

    def __init__(self, coefficient: int, symbols: tuple[Symbol, ...]) -> None:
        self.coefficient, self.symbols = coefficient, symbols

    def __repr__(self) -> str:
        return "*".join([str(self.coefficient), *(symbol.name for symbol in self.symbols)])


Size = Union[int, Product]
_products: weakref.WeakValueDictionary[Any, Product] = weakref.WeakValueDictionary()
_derived: weakref.WeakValueDictionary[Any, Symbol] = weakref.WeakValueDictionary()


def _make(coefficient: int, symbols: Iterable[Symbol]) -> Size:
    ordered = tuple(sorted(symbols, key=lambda symbol: symbol.serial))
    if not (coefficient and ordered):
        return coefficient
    return _products.setdefault((coefficient, ordered), Product(coefficient, ordered))


def named(symbol: Symbol) -> Size:
    return _make(1, [symbol])


def coefficient_of(size: Size) -> int:
    return size.coefficient if isinstance(size, Product) else size


def symbols_of(size: Size) -> tuple[Symbol, ...]:
    return size.symbols if isinstance(size, Product) else ()


def least(size: Size) -> int | None:
    """The lowest value that it can have, or None if there is no such bound."""
    if isinstance(size, int):
        return size
    result = size.coefficient
    for symbol in size.symbols:
        if symbol.least is None or result < 0:
            return None
        result *= symbol.least
    return result


def may_be(size: Size, unit: int) -> bool:
    """Whether it can be `unit`, which is 1 or -1. Those two have special meanings in shapes."""
    if isinstance(size, int):
        return size == unit
    if abs(size.coefficient) > 1 or any((symbol.least or 0) > 1 for symbol in size.symbols):
        return False
    return unit == 1 or least(size) is None


def is_given(size: Size) -> bool:
    """Whether it is positive, and known before the step begins."""
    return (least(size) or 0) > 0 and all(symbol.is_given for symbol in symbols_of(size))


def is_in_loop(size: Size) -> bool:
    return any(symbol.is_in_loop for symbol in symbols_of(size))


def times(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return _make(coefficient_of(a) * coefficient_of(b), symbols_of(a) + symbols_of(b))


def product(sizes: Iterable[Size]) -> Size:
    one: Size = 1
    return functools.reduce(times, sizes, one)


def divide(a: Size, b: Size) -> Size | None:
    """The quotient, if it is sure to leave no remainder."""
    if b == 0 or coefficient_of(a) % coefficient_of(b):
        return None
    if a == 0:
        return 0
    left = list(symbols_of(a))
    for symbol in symbols_of(b):
        if symbol not in left:
            return None
        left.remove(symbol)
    return _make(coefficient_of(a) // coefficient_of(b), left)


def is_multiple(size: Size, of: Size) -> bool:
    return divide(size, of) is not None


def common_factor(a: Size, b: Size) -> Size:
    """The greatest size that is sure to divide both."""
    if a == 0 or b == 0:
        return b if a == 0 else a
    shared, left = [], list(symbols_of(b))
    for symbol in symbols_of(a):
        if symbol in left:
            left.remove(symbol)
            shared.append(symbol)
    return _make(math.gcd(coefficient_of(a), coefficient_of(b)), shared)


def _derive(
    operation: str, operands: Any, lowest: int | None, combine: Callable[[list[int]], int]
) -> Size:
    """`combine` does the operation on the values of the operands."""
    sample = max(1, combine(list(map(estimate, operands))))
    symbol = Symbol(operation, lowest, sample, False, any(map(is_in_loop, operands)))
    symbol.guess = lambda lengths: combine(list(map(lengths.of, operands)))
    return named(_derived.setdefault((operation, operands), symbol))


def plus(a: Size, b: Size) -> Size:
    common = common_factor(a, b)
    if common == 0:
        return 0
    first, second = divide(a, common), divide(b, common)
    assert first is not None and second is not None
    if isinstance(first, int) and isinstance(second, int):
        return times(common, first + second)
    x, y = least(first), least(second)
    lowest = None if x is None or y is None or x + y < 0 else x + y
    total = _derive("sum", frozenset([first, second]), lowest, sum)
    return times(common, total)


def floor_divide(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int) and b:
        return a // b
    is_positive = (least(b) or 0) > 0
    exact = divide(a, b)
    if exact is not None and is_positive:
        return exact
    lowest = 0 if is_positive and least(a) is not None else None
    return _derive("quotient", (a, b), lowest, lambda pair: pair[0] // (pair[1] or 1))


def maximum(a: Size, b: Size) -> Size:
    for first, second in [(a, b), (b, a)]:
        lowest = least(first)
        if first == second or (isinstance(second, int) and lowest is not None and lowest >= second):
            return first
    bounds = [each for each in (least(a), least(b)) if each is not None and each >= 0]
    return _derive("maximum", frozenset([a, b]), max(bounds, default=None), max)


def broadcast(a: Size, b: Size) -> Size:
    """The length to which two axes are broadcast, if the op that does so succeeds."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not may_be(a, 1) and not may_be(b, 1):
        return most_telling(a, b)
    if not may_be(a, 1) or not may_be(b, 1):
        return b if may_be(a, 1) else a
    return _derive("broadcast", frozenset([a, b]), 0, max)


def most_telling(a: Size, b: Size) -> Size:
    """Picks from two names for one length the one that proves more.

    The rows are a factor above 1.
    """

    def worth(size: Size) -> tuple[bool, ...]:
        has_rows = any(each.is_given and (each.least or 0) > 1 for each in symbols_of(size))
        return has_rows, isinstance(size, int), is_given(size), not may_be(size, 1)

    return b if worth(b) > worth(a) else a


def estimate(size: Size) -> int:
    result = coefficient_of(size)
    for symbol in symbols_of(size):
        result *= symbol.sample
    return result


def evaluate(size: Size, given: Mapping[Symbol, int]) -> int:
    result = coefficient_of(size)
    for symbol in symbols_of(size):
        result *= given[symbol]
    return result


class Lengths:
    """The values of sizes in one run. Those that its inputs do not give are guessed."""

    def __init__(self, given: Mapping[Symbol, int]) -> None:
        self._known = dict(given)
        self.used: set[Symbol] = set()  # Those whose values have been asked for.

    def of(self, size: Size) -> int:
        result = coefficient_of(size)
        for symbol in symbols_of(size):
            if symbol not in self._known:
                self._known[symbol] = symbol.sample  # In a loop, a guess may lead back to itself.
                if symbol.guess is not None:
                    self._known[symbol] = symbol.guess(self)
            self.used.add(symbol)
            result *= self._known[symbol]
        return result

    def product(self, dims: Iterable[Size]) -> int:
        result = 1
        for size in dims:
            result *= self.of(size)
        return abs(result)


Guess = Callable[[Lengths], int]
