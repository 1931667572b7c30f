"""Finds the rows among a step's inputs, and makes the plan that splits them."""

from __future__ import annotations

import collections
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from graphsync import compat
from graphsync.compat import tf
from graphsync.ops import reducescatter
from graphsync.partition import roles, sizes, values, work
from graphsync.partition.conversions import COUNT, FIRST, ROWS
from graphsync.partition.emission import Emission
from graphsync.partition.layouts import CHIEF, REPLICATED, Layout, bounds
from graphsync.partition.nodes import Unsplittable
from graphsync.partition.propagation import HEAVY, Given, Propagation
from graphsync.partition.shards import BOUNDS
from graphsync.partition.step import Step
from graphsync.partition.writer import ALL, CHIEF_ONLY, EXECUTORS

Inputs = Mapping[str, np.ndarray]  # By the names of the script's tensors.
NO_ROWS = "none of its inputs has rows"
_GOOD_SHARE = 0.9
_MOST_GUESSES = 3


class Guess(NamedTuple):
    """Where the rows are, and for which shapes that is to hold."""

    rows: int
    axes: Mapping[str, int]
    scalars: tuple[str, ...]  # Inputs that give the number of rows.
    fixes_rows: bool  # For a graph that has that number among its constants,
    fixes_all: bool = False  # or other sizes of its inputs too.


def _guesses(step: Step, inputs: Inputs) -> Iterator[Guess]:
    """Any is right. The wrong axis is only slow, as its tensors are soon gathered."""
    arrays = {n: inputs[n] for n, node in step.inputs.items() if roles.is_number(node.dtypes[0])}
    weights: dict[tuple[int, int], int] = collections.Counter()
    for array in arrays.values():
        for axis, size in enumerate(array.shape[:2]):
            weights[axis, size] += array.size
    found = sorted(weights, key=lambda key: (key[0], -weights[key]))
    shapes = [
        node.inputs[0].node.shapes[node.inputs[0].port] for node in step.order if node.type in HEAVY
    ]
    found += [(0, shape[0]) for shape in shapes[:1] if shape and shape[0]]  # As a generator has.
    guesses = []
    for preferred, rows in list(dict.fromkeys(key for key in found if key[1] > 1))[:_MOST_GUESSES]:
        axes = {}
        for name, array in arrays.items():
            places = [axis for axis, size in enumerate(array.shape[:2]) if size == rows]
            if places:
                axes[name] = preferred if preferred in places else places[0]
        scalars = [n for n, a in arrays.items() if not a.ndim and a.dtype.kind == "i" and a == rows]
        is_static = not axes or any(
            (step.inputs[name].shapes[0] or [None] * 2)[axis] for name, axis in axes.items()
        )
        guesses.append(Guess(rows, axes, tuple(scalars), is_static))
    yield from guesses
    yield from (guess._replace(fixes_rows=True) for guess in guesses if not guess.fixes_rows)
    for guess in guesses[:1]:
        yield guess._replace(fixes_rows=True, fixes_all=True)


class Plan:
    """What every worker runs for one kind of step, at any shapes that `rows_in` accepts."""

    def __init__(
        self,
        step: Step,
        inputs: Inputs,
        prefix: str,
        draws_all: bool = False,
        is_sharded: bool = False,
    ) -> None:
        """With `draws_all`, the script's own kernels draw every random number."""
        self.prefix, self._step, self._draws_all = prefix, step, draws_all
        self._shapes = {name: inputs[name].shape for name in step.inputs}
        tried = []
        for guess in _guesses(step, inputs):
            tried.append((self._propagate(guess), guess))
            if tried[-1][0].heavy_share >= _GOOD_SHARE:
                break
        if not tried:
            raise Unsplittable(NO_ROWS)
        best = max(tried, key=lambda pair: round(pair[0].heavy_share, 2))
        self.work, self._guess = best
        if best is not tried[-1]:
            self._propagate(self._guess)
        if not self.work.share:
            raise Unsplittable("none of its work is done row by row")
        made = Emission(step, prefix, self._rows, self._sample, draws_all, is_sharded)
        self.is_sharded, self.shares = is_sharded, made.shards.slots
        self.shardable_elements = sum(update.length for update in made.shardable.values())
        self._lengths = made.shards.lengths
        self.feeds, self.fetches, self.draws = made.feeds, made.fetches, made.draws
        self.collectives, self.gate, self.on_chief = (
            made.writer.collectives,
            made.gate,
            made.on_chief,
        )
        self.hidden_draws = [node.op for node in made.hidden_draws]
        # Grappler must not find one of them unneeded on some workers only.
        self.targets = made.targets + [each.outputs[0] for each in self.collectives]
        self.variables = [  # Those that it needs whole.
            node for node in made.shared if node.role == roles.VARIABLE and node not in self.shares
        ]
        self.written = {
            variable.name
            for node in step.order
            if node.role == roles.WRITE
            for variable in filter(None, map(step.handles.variable_of, node.inputs))
        }
        self._graphs, self._shared = made.writer.graphs, made.shared

    def _propagate(self, guess: Guess) -> work.Work:
        self._rows = rows = guess.rows if guess.fixes_rows else sizes.ROWS
        self._sample, given = {"rows": guess.rows}, {}
        for name, node in self._step.inputs.items():
            shape = self._shapes[name]
            dims = list(shape if guess.fixes_all else node.shapes[0] or [None] * len(shape))
            for axis, size in enumerate(shape):
                if dims[axis] is None:
                    self._sample[f"{name}[{axis}]"] = size
                    dims[axis] = sizes.symbol(f"{name}[{axis}]")
            layout = REPLICATED if roles.is_number(node.dtypes[0]) else CHIEF
            if name in guess.axes:
                layout, dims[guess.axes[name]] = Layout("split", guess.axes[name], 1, 1), rows
            value = None
            if not shape and node.dtypes[0] in values.INTEGERS:
                value = values.array(rows if name in guess.scalars else sizes.symbol(name))
            given[node] = Given(dims, layout, value)
        done = Propagation(self._step, given, rows, splits_draws=not self._draws_all)
        return work.estimate(self._step.order, done.axes, self._sample)

    def rows_in(self, inputs: Inputs) -> int | None:
        """None if the plan does not hold for these."""
        guess = self._guess
        for name, shape in self._shapes.items():
            new = inputs[name].shape
            if len(new) != len(shape) or (guess.fixes_all and new != shape):
                return None
            if shape[:1] == (1,) != new[:1] and self.work.heavy_share < _GOOD_SHARE:
                return None  # It was made for a single row, and has taken another axis.
        found = {inputs[name].shape[axis] for name, axis in guess.axes.items()}
        found.update(int(inputs[name]) for name in guess.scalars)
        found.update([guess.rows] * guess.fixes_rows)
        return found.pop() if len(found) == 1 else None

    def placeholders(self, is_chief: bool) -> list[str]:
        own = [feed.placeholder for feed in self.feeds if is_chief or feed.layout != CHIEF]
        return [self.prefix + name for name in (ROWS, FIRST, COUNT, BOUNDS)] + own

    def values_for(self, inputs: Inputs, rows: int, rank: int, size: int) -> list[np.ndarray]:
        """For that worker's `placeholders`."""
        first, end = bounds(rows, rank, size)
        result = [np.array(number, np.int32) for number in (rows, first, end - first)]
        shares = [reducescatter.bounds(length, rank, size) for length in self._lengths]
        result.append(np.array([n for at, to in shares for n in (at, to - at)], np.int32))
        for tensor, _, layout in self.feeds:
            if layout.is_split:
                result.append(inputs[tensor][(slice(None),) * layout.axis + (slice(first, end),)])
            elif rank == 0 or layout != CHIEF:
                result.append(inputs[tensor])
        return result

    def graph_def(self, is_chief: bool) -> Any:
        """Without the collectives. The chief's goes with the script's graph."""
        result = tf.GraphDef()
        result.CopyFrom(self._graphs[ALL])
        result.MergeFrom(self._graphs[CHIEF_ONLY if is_chief else EXECUTORS])
        return result

    def shared_nodes(self) -> list[Any]:
        """What an executor needs of the script's graph."""
        result = []
        for node in self._shared:
            definition = tf.NodeDef()
            if roles.is_handle(node):
                definition.name, definition.op = node.name, "Const"
                definition.attr["dtype"].type = tf.int32.as_datatype_enum
                definition.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0))
            else:
                definition.CopyFrom(node.op.node_def)
                if compat.COLOCATION in definition.attr:
                    del definition.attr[compat.COLOCATION]
            result.append(definition)
        return result
