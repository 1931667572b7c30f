"""Gives a plan the numbers that the script's seeded ops would draw.

Each such kernel counts what it has drawn, and a Session finds the kernel by its node's name. So
the script's own node has to draw. For a large draw, the workers make their own rows instead. The
script's kernel then lags behind, and draws what it has missed before it is used again.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import loading, philox
from graphsync.compat import tf
from graphsync.partition import layouts, sizes
from graphsync.partition.lowering.lowered import Stream
from graphsync.partition.sizes import Symbol
from graphsync.partition.step import functions, roles
from graphsync.partition.step.nodes import Node, Unsplittable
from graphsync.partition.step.step import Step

_MOST_AT_ONCE = 1 << 22
# What TensorFlow puts into the names of a function's nodes, when it inlines the function.
_INLINED_AS = {
    "f": "",
    "then_branch": "then",
    "else_branch": "else",
    "body": "body",
    "cond": "cond",
}


class LostStream(Exception):
    """The numbers that a kernel has drawn were not found in its stream."""


class _Place:
    """Of one kernel's stream."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.next = 0  # Where the next draw begins, or else the last place that was known.
        self.is_known = False
        self.missed = 0  # The numbers that the workers have made, and the kernel has not.


def check(step: Step) -> None:
    """Refuses a step with a seeded op that cannot be run by itself."""
    for node in step.order:
        if node.role is roles.Role.DRAW and roles.is_seeded(node):
            _awaited(node)


def _awaited(node: Node) -> list[Any]:
    """What to feed, so that all that a draw waits for is there. A loop's pivot is such an op."""
    controls = node.op.control_inputs
    if controls and (node.is_in_function or any(not _is_pivot(op) for op in controls)):
        raise Unsplittable("a seeded random op waits for another op", node)
    return [op.inputs[0] for op in controls]


def _is_pivot(op: Any) -> bool:
    return op.type == "Identity" and not op.control_inputs and op.inputs[0].op.type == "Switch"


class Streams:
    def __init__(self, sess: Any, pool: int) -> None:
        """The kernels run on that inter-op `pool`, as a step's own threads may all be waiting."""
        self._sess, self._pool = sess, pool
        self._kernels: dict[str, Callable[..., Any]] = {}  # By the name of the step's node.
        self._places: dict[str, _Place] = {}
        self._undo: list[tuple[_Place, int]] = []

    def lacks_kernels_for(self, step: Step) -> bool:
        """Whether `find_kernels` has to be shown a run of the script's own graph first."""
        return any(node.name not in self._kernels for node in step.seeded_in_functions)

    def find_kernels(self, step: Step, graphs: Sequence[tf.GraphDef]) -> None:
        """For the seeded ops in functions, from the partition graphs of a whole run."""
        seeded = [proto for graph in graphs for proto in graph.node if "seed" in proto.attr]
        for node in step.seeded_in_functions:
            if node.name not in self._kernels:
                pattern = _inlined_name(node.name)
                names = [proto.name for proto in seeded if re.fullmatch(pattern, proto.name)]
                if len(names) != 1:
                    reason = "a seeded random op is in a function that TensorFlow does not inline"
                    raise Unsplittable(reason, node)
                self._kernels[node.name] = self._kernel_in_function(node, names[0])

    def _kernel_in_function(self, node: Node, name: str) -> Callable[..., Any]:
        """TensorFlow inlines v2 control flow in the Session's own graph, and calls only later."""
        if self._has_node(name):
            if any(tensor.op.type == "Placeholder" for tensor in node.op.inputs):
                raise Unsplittable(
                    "a seeded random op takes its shape from outside its cond or loop", node
                )
            scope = name[: -len(node.op.name)]
            return self._kernel(node, name, [scope + tensor.name for tensor in node.op.inputs])
        graph_def, feeds = tf.GraphDef(), []
        for place, tensor in enumerate(node.op.inputs):
            feeds.append(f"graphsync_draw/{name}/input_{place}")
            loading.add_node(graph_def, feeds[-1], "Placeholder", [], dtype=tensor.dtype)
        graph_def.node.add(name=name, input=feeds).MergeFrom(node.definition.proto)
        compat.extend_session(self._sess, graph_def)
        return self._kernel(node, name, feeds)

    def _has_node(self, name: str) -> bool:
        try:
            loading.make_callable(self._sess, [f"{name}:0"], [f"{name}:0"])
        except tf.errors.InvalidArgumentError as error:
            return "both fed and fetched" in error.message
        except tf.errors.NotFoundError:
            return False
        return True

    def _kernel(self, node: Node, name: str, feeds: Sequence[str]) -> Callable[..., Any]:
        awaited = [tensor for tensor in _awaited(node) if tensor.name not in feeds]
        zeros = [np.zeros((), tensor.dtype.as_numpy_dtype) for tensor in awaited]
        distinct = list(dict.fromkeys(feeds))
        fetches = [f"{name}:{port}" for port in range(len(node.dtypes))]
        fed = distinct + [tensor.name for tensor in awaited]
        run = loading.make_callable(self._sess, fed, fetches, pool=self._pool)
        return lambda *given: run(*(np.asarray(given[feeds.index(n)]) for n in distinct), *zeros)

    def _kernel_of(self, node: Node) -> Callable[..., Any]:
        if node.name not in self._kernels:
            feeds = [tensor.name for tensor in node.op.inputs]
            self._kernels[node.name] = self._kernel(node, node.op.name, feeds)
        return self._kernels[node.name]

    def drawing(self, node: Node) -> Callable[..., Any]:
        """A function of the op's inputs that has the script's kernel draw."""
        # A copy of the whole step has ops in branches that are never taken, whose kernels no run
        # has shown.
        if not node.is_in_function:
            self._kernel_of(node)

        def draw(*given: Any) -> list[np.ndarray]:
            self.catch_up([node.name])
            return list(map(np.asarray, self._kernels[node.name](*given)))

        return draw

    @property
    def followed(self) -> list[str]:
        """The names of the ops whose places are known, and would not be after a draw of theirs."""
        return [name for name, place in list(self._places.items()) if place.is_known]

    def catch_up(self, names: Iterable[str]) -> None:
        """Before these ops of the script's may draw, which they then do unseen."""
        for name in names:
            place = self._places.get(name)
            if place is not None:
                place.is_known = False
                while place.missed:
                    count = min(place.missed, _MOST_AT_ONCE)
                    self._draw_flat(place.node, count)
                    place.missed -= count

    def _draw_flat(self, node: Node, count: int) -> np.ndarray:
        (shape,) = node.op.inputs
        rank = shape.shape.num_elements() or 1
        return self._kernel_of(node)(
            np.array([count] + [1] * (rank - 1), shape.dtype.as_numpy_dtype)
        )[0]

    def states(
        self,
        streams: Sequence[Stream],
        given: Mapping[Symbol, int],
        size: int,
        kept: dict[str, list[Any]],
    ) -> list[list[np.ndarray]]:
        """For each worker, its generators' states. It moves the streams on by this run's draws.

        A draw that is in `kept` has been made already. One that it has to make goes there.
        """
        self._undo = []
        result: list[list[np.ndarray]] = [[] for _ in range(size)]
        for stream in streams:
            node, place = (
                stream.node,
                self._places.setdefault(stream.node.name, _Place(stream.node)),
            )
            rows, each = (sizes.evaluate(size, given) for size in (stream.rows, stream.each))
            if not (place.is_known or kept[node.name]):
                shape = [sizes.evaluate(size, given) for size in stream.dims]
                kept[node.name].append([self._draw_flat(node, rows * each).reshape(shape)])
            if kept[node.name]:
                strides = {rows * each, each, sizes.coefficient_of(stream.each)}
                start = self._locate(place, kept[node.name][0][0], sorted(strides, reverse=True))
            else:
                start = place.next
                place.missed += rows * each
                self._undo.append((place, rows * each))
            place.next, place.is_known = start + rows * each, True
            for rank, states in enumerate(result):
                first, _ = layouts.bounds(rows, rank, size)
                states.append(
                    philox.state(node.attr("seed"), node.attr("seed2"), start, first * each)
                )
        return result

    def _locate(self, place: _Place, drawn: np.ndarray, strides: Sequence[int]) -> int:
        node = place.node
        start = place.next - drawn.size if place.is_known else place.next
        is_normal = node.type == "RandomStandardNormal"
        found = philox.locate(
            node.attr("seed"), node.attr("seed2"), is_normal, drawn, start, strides
        )
        if found is None:
            raise LostStream
        return found

    def take_back(self) -> None:
        """The run for which `states` was last called has been given up."""
        for place, count in self._undo:
            place.next, place.missed = place.next - count, place.missed - count
        self._undo = []


def _inlined_name(name: str) -> str:
    """A pattern for the name that TensorFlow gives to the node which the planner has named so."""
    first, *parts = name.split("/" + functions.MARK)
    pattern = re.escape(first)
    for part in parts:
        attr, _, rest = part.partition("/")
        word = _INLINED_AS.get(attr, attr.replace("branches.", "branch"))
        pattern += (rf"/{word}/_\d+/" if word else "/") + re.escape(rest)
    return pattern
