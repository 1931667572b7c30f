"""What a rule knows of an op: its attributes, and what is proven about its inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from graphsync.partition.definitions import Definition
from graphsync.partition.sizes import Size


class Unknown(Exception):
    """A rank, an axis or a shape is not known before the step. That is no fault of the rule's."""


class Fact(NamedTuple):
    """What is proven about one tensor. A handle's `dims` are those of its variable."""

    dims: tuple[Size, ...] | None = None
    value: tuple[Size, ...] | None = None  # The elements of a small tensor of integers or booleans.

    def array(self) -> np.ndarray:
        if self.value is None:
            raise Unknown
        shape: Any = self.dims
        return np.array(self.value, object).reshape(shape)


class Op(NamedTuple):
    """The methods take the place of an input, and raise `Unknown` where nothing is proven."""

    definition: Definition
    inputs: tuple[Fact, ...]

    @property
    def type(self) -> str:
        return self.definition.type

    @property
    def output_count(self) -> int:
        return len(self.definition.dtypes)

    def attr(self, name: str, otherwise: Any = None) -> Any:
        return self.definition.attr(name, otherwise)

    def dims(self, place: int) -> tuple[Size, ...]:
        dims = self.inputs[place].dims
        if dims is None:
            raise Unknown
        return dims

    def rank(self, place: int, at_least: int = 0) -> int:
        """An op with a rank that it cannot take may lie in a branch that never runs."""
        if len(self.dims(place)) < at_least:
            raise Unknown
        return len(self.dims(place))

    def labels(self, place: int, at_least: int = 0) -> list[Any]:
        """A label for each axis of that input, which is the number of the axis."""
        return list(range(self.rank(place, at_least)))

    def value(self, place: int, length: int | None = None) -> tuple[Size, ...]:
        value = self.inputs[place].value
        if value is None or length not in (None, len(value)):
            raise Unknown
        return value

    def scalar(self, place: int) -> Size | None:
        value = self.inputs[place].value
        return value[0] if value else None

    def ints(self, place: int, length: int | None = None) -> list[int]:
        found = [each for each in self.value(place, length) if isinstance(each, int)]
        if len(found) < len(self.value(place)):
            raise Unknown
        return found

    def axes(self, place: int, rank: int) -> list[int]:
        """The value of an input that names axes of a tensor of that rank."""
        return [axis_in(axis, rank) for axis in self.ints(place)]

    def axis(self, place: int, rank: int) -> int:
        return axis_in(self.ints(place, 1)[0], rank)


def axis_in(axis: int, rank: int) -> int:
    """The axis counted from the front, where a negative one counts from the end."""
    if not -rank <= axis < rank:
        raise Unknown
    return axis % rank
