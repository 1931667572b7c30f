"""What a plan takes for granted of a step's inputs. All of it is checked before each run."""

from __future__ import annotations

import collections
from typing import Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync.partition import sizes
from graphsync.partition.definitions import is_number
from graphsync.partition.rules.op import Fact
from graphsync.partition.sizes import Size, Symbol
from graphsync.partition.step.step import Step

Inputs = Mapping[str, np.ndarray]  # By the names of the script's tensors.
Shapes = Mapping[str, Sequence[int]]
_MOST_GUESSES = 3
PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv")


class Guess(NamedTuple):
    """Where the rows are. Every guess gives the right result, and a poor one is only slow."""

    rows: int
    axes: Mapping[str, int]  # By input, the axis that is split.
    fixes_rows: bool  # For a graph that has that number among its constants,
    fixes_all: bool = False  # or other sizes of its inputs too.


class Assumptions(NamedTuple):
    rows: Size
    axes: Mapping[str, int]
    facts: Mapping[str, Fact]  # By input. Each size is an int or a single symbol.

    def check(self, inputs: Inputs) -> dict[Symbol, int] | None:
        """The value of each symbol, or None if the assumptions do not hold for these inputs."""
        given: dict[Symbol, int] = {}
        for name, (dims, value) in self.facts.items():
            array = inputs[name]
            assert dims is not None
            if array.ndim != len(dims):
                return None
            found = [*array.shape, *(array.ravel().tolist() if value else ())]
            for size, number in zip(dims + (value or ()), found):
                if isinstance(size, int):
                    holds = size == number
                else:
                    (symbol,) = size.symbols
                    holds = given.setdefault(symbol, number) == number
                    holds &= symbol.least is None or number >= symbol.least
                if not holds:
                    return None
        return given


def guesses(step: Step, inputs: Inputs) -> Iterator[Guess]:
    """The guesses, the likeliest first.

    The rows are the first or second axis of the largest inputs.
    """
    arrays = {n: inputs[n] for n, node in step.inputs.items() if is_number(node.dtypes[0])}
    weights: dict[tuple[int, int], int] = collections.Counter()
    for array in arrays.values():
        for axis, size in enumerate(array.shape[:2]):
            weights[axis, size] += array.size
    found = sorted(weights, key=lambda key: (key[0], -weights[key]))
    found += [(0, rows) for rows in _rows_of_first_product(step)]  # As a generator's noise has.
    made = []
    for preferred, rows in list(dict.fromkeys(key for key in found if key[1] > 1))[:_MOST_GUESSES]:
        axes = {}
        for name, array in arrays.items():
            places = [axis for axis, size in enumerate(array.shape[:2]) if size == rows]
            if places:
                axes[name] = preferred if preferred in places else places[0]
        is_fed = bool(axes) or any(_is_count(a) and a.item() == rows for a in arrays.values())
        is_static = any(_static_dims(step, name, arrays[name])[axes[name]] for name in axes)
        made.append(Guess(rows, axes, is_static or not is_fed))
    yield from made
    yield from (guess._replace(fixes_rows=True) for guess in made if not guess.fixes_rows)
    if any(None in _static_dims(step, name, array) for name, array in arrays.items()):
        yield from (guess._replace(fixes_rows=True, fixes_all=True) for guess in made[:1])


def _rows_of_first_product(step: Step) -> list[int]:
    for node in step.order:
        if node.type.startswith(PRODUCTS):
            shape = node.op.inputs[0].shape
            return [size for size in (shape.as_list() if shape.ndims else [])[:1] if size]
    return []


def _is_count(array: np.ndarray) -> bool:
    return array.ndim == 0 and array.dtype.kind == "i"


def _static_dims(step: Step, name: str, array: np.ndarray) -> list[int | None]:
    shape = step.inputs[name].tensors[0].shape
    return (
        shape.as_list()
        if shape.is_compatible_with(array.shape) and shape.ndims
        else [None] * array.ndim
    )


def _numbers(name: str, array: np.ndarray) -> dict[tuple[str, int], int]:
    """Its lengths by axis. Its values follow, if it may be a count or a sparse tensor's shape."""
    numbers = list(array.shape)
    if _is_count(array) or (array.dtype == np.int64 and array.ndim == 1 and 2 <= array.size <= 4):
        numbers += array.ravel().tolist()
    return {(name, place): number for place, number in enumerate(numbers)}


class History:
    """The sizes of the inputs for which plans were made. They tell a chance from a rule."""

    def __init__(self) -> None:
        self._runs: list[dict[tuple[str, int], int]] = []

    def add(self, step: Step, inputs: Inputs) -> None:
        self._runs.append({})
        for name in step.inputs:
            self._runs[-1].update(_numbers(name, inputs[name]))

    def of(self, name: str, place: int) -> tuple[int | None, ...]:
        return tuple(run.get((name, place)) for run in self._runs)


def assume(step: Step, inputs: Inputs, guess: Guess, history: History) -> Assumptions:
    """The assumptions for a guess. Sizes that have been equal in every run get the same symbol."""
    rows: Size = guess.rows
    if not guess.fixes_rows:
        rows = sizes.named(Symbol("rows", 2, guess.rows, is_given=True))
    symbols: dict[tuple[int | None, ...], Size] = {}
    rows_were = collections.Counter(history.of(name, axis) for name, axis in guess.axes.items())
    axes = {
        name: axis
        for name, axis in guess.axes.items()
        if history.of(name, axis) == rows_were.most_common(1)[0][0]
    }

    def size_of(name: str, place: int, number: int, may_be_rows: bool) -> Size:
        past = history.of(name, place)
        is_rows = number == guess.rows and (not axes or past == rows_were.most_common(1)[0][0])
        if may_be_rows and is_rows:
            return rows
        label, lowest = f"{name}[{place}]", min(each or 0 for each in past)
        if lowest < 1:
            return sizes.named(Symbol(label, None, max(1, number)))
        return symbols.setdefault(past, sizes.named(Symbol(label, 1, number, is_given=True)))

    facts = {}
    for name in step.inputs:
        array, dims = inputs[name], []
        for axis, static in enumerate(_static_dims(step, name, array)):
            length = array.shape[axis]
            if axes.get(name) == axis:
                dims.append(rows)
            elif static is not None or guess.fixes_all or length == 0:
                dims.append(length)
            else:
                dims.append(size_of(name, axis, length, may_be_rows=False))
        values = list(_numbers(name, array).values())[array.ndim :]
        value: tuple[Size, ...] | None = None
        if _is_count(array):
            value = (size_of(name, 0, values[0], may_be_rows=True),)
        elif values and _is_sparse_shape(step, name):
            dims = [array.size]
            axes.pop(name, None)
            value = tuple(size_of(name, 1 + p, n, may_be_rows=p == 0) for p, n in enumerate(values))
        facts[name] = Fact(tuple(dims), value)
    if not any(rows in (fact.dims or ()) + (fact.value or ()) for fact in facts.values()):
        rows = guess.rows
    return Assumptions(rows, axes, facts)


def _is_sparse_shape(step: Step, name: str) -> bool:
    readers = step.readers.get(step.inputs[name].outputs[0], ())
    return any(node.type == "SparseTensorDenseMatMul" and place == 2 for node, place in readers)
