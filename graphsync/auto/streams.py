"""Gives a plan the numbers that the script's seeded ops would draw.

Each such kernel counts what it has drawn, and a Session finds the kernel by its node's name. So
the script's own node has to draw. For a large draw, the workers make their own rows instead. The
script's kernel then lags behind, and draws what it has missed before it is used again.
"""

from __future__ import annotations

import collections
import functools
import re
import secrets
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.auto import loading, philox
from graphsync.compat import BaseSession, Operation, SessionCallable, Tensor, tf
from graphsync.ops.lowering import extension
from graphsync.partition import sizes
from graphsync.partition.layouts import Position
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


class Start(NamedTuple):
    """Where the numbers of one draw begin."""

    seed: int
    seed2: int
    place: int
    is_scripts: bool  # Or else the op has no seed, and these are new for each run.


def states(
    streams: Sequence[Stream],
    starts: Mapping[str, Start],
    given: Mapping[Symbol, int],
    position: Position,
) -> list[np.ndarray]:
    """The states of the generators for the rows at that position."""
    found = []
    for stream in streams:
        rows, each = (sizes.evaluate(length, given) for length in (stream.rows, stream.each))
        first, _ = position.bounds(rows)
        found.append(philox.state(*starts[stream.node.name][:3], first * each))
    return found


class _Place:
    """How far one kernel has come in its stream of random numbers."""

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


def _awaited(node: Node) -> list[Tensor]:
    """What to feed, so that all that a draw waits for is there. A loop's pivot is such an op."""
    controls = node.op.control_inputs
    if controls and (node.is_in_function or any(not _is_pivot(op) for op in controls)):
        raise Unsplittable("a seeded random op waits for another op", node)
    return [op.inputs[0] for op in controls]


def _is_pivot(op: Operation) -> bool:
    return op.type == "Identity" and not op.control_inputs and op.inputs[0].op.type == "Switch"


class Streams:
    def __init__(self, sess: BaseSession, pool: int) -> None:
        """The kernels run on that inter-op `pool`, as a step's own threads may all be waiting."""
        self._sess, self._pool = sess, pool
        self._kernels: dict[str, SessionCallable] = {}  # By the name of the step's node.
        self._places: dict[str, _Place] = {}
        self._undo: list[tuple[_Place, int]] = []
        self._taken_over: set[str] = set()  # The ops whose streams only our own kernels follow.
        self._initialized: dict[str, int] = collections.Counter()  # The numbers made for each op.
        self._drawn_whole: set[str] = set()

    def lacks_kernels_for(self, step: Step) -> bool:
        """Whether `find_kernels` has to be shown a run of the script's own graph first."""
        return any(node.name not in self._kernels for node in step.seeded_in_functions)

    def find_kernels(self, step: Step, graphs: Sequence[tf.GraphDef]) -> None:
        """Finds the kernels of the seeded ops in functions, in a whole run's partition graphs."""
        seeded = [proto for graph in graphs for proto in graph.node if "seed" in proto.attr]
        for node in step.seeded_in_functions:
            if node.name not in self._kernels:
                pattern = _inlined_name(node.name)
                names = [proto.name for proto in seeded if re.fullmatch(pattern, proto.name)]
                if len(names) != 1:
                    reason = "a seeded random op is in a function that TensorFlow does not inline"
                    raise Unsplittable(reason, node)
                self._kernels[node.name] = self._kernel_in_function(node, names[0])

    def _kernel_in_function(self, node: Node, name: str) -> SessionCallable:
        """The kernel with that name. Only v2 control flow is inlined in the Session's own graph."""
        if self._has_node(name):
            if any(tensor.op.type == "Placeholder" for tensor in node.op.inputs):
                raise Unsplittable(
                    "a seeded random op takes its shape from outside its cond or loop", node
                )
            scope = name[: -len(node.op.name)]
            return self._kernel(node, name, [scope + tensor.name for tensor in node.op.inputs])
        return self._add_kernels({name: node})[0]

    def _add_kernels(self, wanted: Mapping[str, Node]) -> list[SessionCallable]:
        """Copies of these ops, under these names, whose inputs are fed."""
        graph_def, feeds = tf.GraphDef(), {}
        for name, node in wanted.items():
            feeds[name] = [f"graphsync_draw/{name}/input_{p}" for p in range(len(node.inputs))]
            for fed, given in zip(feeds[name], node.inputs):
                loading.add_node(graph_def, fed, "Placeholder", [], dtype=given.dtype.base_dtype)
            graph_def.node.add(name=name, input=feeds[name]).MergeFrom(node.definition.proto)
        compat.extend_session(self._sess, graph_def)
        return [self._kernel(node, name, feeds[name], awaited=()) for name, node in wanted.items()]

    def lacking_kernels(self, step: Step) -> list[Node]:
        """The draws that no kernel of the script's can be asked to make."""
        draws = [node for node in step.order if node.role is roles.Role.DRAW]
        own = [node for node in draws if node.is_in_function or not roles.is_seeded(node)]
        return [node for node in own if node.name not in self._kernels]

    def take_over(self, draws: Sequence[Node]) -> None:
        """Gives them new kernels. One with a seed begins its stream, as the script's would."""
        if draws:
            kernels = self._add_kernels({f"graphsync_draw/{node.name}": node for node in draws})
            self._kernels.update(zip([node.name for node in draws], kernels))
            self._taken_over.update(node.name for node in draws if roles.is_seeded(node))

    def has_taken_over(self, may_draw: Callable[[str], bool]) -> bool:
        """Whether the script's graph would draw such numbers a second time."""
        return any(map(may_draw, self._taken_over))

    def _has_node(self, name: str) -> bool:
        try:
            extension.make_callable(self._sess, [f"{name}:0"], [f"{name}:0"])
        except tf.errors.InvalidArgumentError as error:
            return "both fed and fetched" in error.message
        except tf.errors.NotFoundError:
            return False
        return True

    def _kernel(
        self, node: Node, name: str, feeds: Sequence[str], awaited: Sequence[Tensor] | None = None
    ) -> SessionCallable:
        waits = _awaited(node) if awaited is None else awaited
        awaited = [tensor for tensor in waits if tensor.name not in feeds]
        zeros = [np.zeros((), tensor.dtype.as_numpy_dtype) for tensor in awaited]
        distinct = list(dict.fromkeys(feeds))
        fetches = [f"{name}:{port}" for port in range(len(node.dtypes))]
        fed = distinct + [tensor.name for tensor in awaited]

        @functools.lru_cache(maxsize=None)
        def prepared() -> SessionCallable:
            options = tf.RunOptions(inter_op_thread_pool=self._pool)
            return extension.make_callable(self._sess, fed, fetches, options=options)

        def draw(*given: np.ndarray) -> list[np.ndarray]:
            return prepared()(*(np.asarray(given[feeds.index(each)]) for each in distinct), *zeros)

        return draw

    def _kernel_of(self, node: Node) -> SessionCallable:
        if node.name not in self._kernels:
            feeds = [tensor.name for tensor in node.op.inputs]
            self._kernels[node.name] = self._kernel(node, node.op.name, feeds)
        return self._kernels[node.name]

    def drawing(self, node: Node) -> SessionCallable:
        """A function of the op's inputs that has the script's kernel draw."""
        # A copy of the whole step has ops in branches that are never taken, whose kernels no run
        # has shown.
        if not node.is_in_function:
            self._kernel_of(node)

        def draw(*given: np.ndarray) -> list[np.ndarray]:
            self.catch_up([node.name])
            return list(map(np.asarray, self._kernels[node.name](*given)))

        return draw

    @property
    def followed(self) -> list[str]:
        """The names of the ops whose places are known, and would not be after a draw of theirs."""
        return [name for name, place in list(self._places.items()) if place.is_known]

    def catch_up(self, names: Iterable[str]) -> None:
        """Moves these ops' kernels on, before the script's graph draws from them unseen."""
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

    def starts(
        self,
        streams: Sequence[Stream],
        given: Mapping[Symbol, int],
        kept: dict[str, list[Any]],
        saves_memory: bool = False,
    ) -> dict[str, Start]:
        """Where each of this run's draws begins. It moves the streams on by them.

        A draw that is in `kept` has been made already. One that it has to make goes there, unless
        it `saves_memory`: it then makes only the first numbers, and the run cannot be taken back.
        """
        self._undo = []
        found = {}
        for stream in streams:
            node = stream.node
            if roles.is_seeded(node):
                place = self._move_on(stream, given, kept[node.name], saves_memory)
                found[node.name] = Start(node.attr("seed"), node.attr("seed2"), place, True)
            else:
                found[node.name] = Start(secrets.randbits(63), secrets.randbits(63), 0, False)
        return found

    def start_of_initializer(self, op: Operation) -> Start:
        """Where an initializer's draw begins, if it is made by rows in every run.

        Its kernel has never drawn.
        """
        seeds = op.get_attr("seed"), op.get_attr("seed2")
        if not any(seeds):
            return Start(secrets.randbits(63), secrets.randbits(63), 0, False)
        place = self._initialized[op.name]
        self._initialized[op.name] += op.outputs[0].shape.num_elements()
        return Start(*seeds, place, True)

    def note_drawn_whole(self, ops: Iterable[Operation]) -> None:
        """Notes that the script's graph is about to run these ops.

        Their kernels first draw what was made by rows.
        """
        for op in ops:
            if op.type.startswith(("Random", "Truncated")):
                self._drawn_whole.add(op.name)
                missed = self._initialized.pop(op.name, 0)
                if missed:
                    draw = extension.make_callable(self._sess, [op.inputs[0].name], [op.name])
                    ones = [1] * (op.outputs[0].shape.ndims - 1)
                    for first in range(0, missed, _MOST_AT_ONCE):
                        shape = [min(_MOST_AT_ONCE, missed - first), *ones]
                        draw(np.array(shape, op.inputs[0].dtype.as_numpy_dtype))

    def has_drawn_whole(self, name: str) -> bool:
        return name in self._drawn_whole

    def _move_on(
        self, stream: Stream, given: Mapping[Symbol, int], kept: list[Any], saves_memory: bool
    ) -> int:
        node = stream.node
        place = self._places.setdefault(node.name, _Place(node))
        rows, each = (sizes.evaluate(size, given) for size in (stream.rows, stream.each))
        count = rows * each
        strides = sorted({count, each, sizes.coefficient_of(stream.each)}, reverse=True)
        if kept:
            start = self._locate(place, kept[0][0], strides)
        elif place.is_known:
            start = place.next
            place.missed += count
            self._undo.append((place, count))
        elif saves_memory:
            first = self._draw_flat(node, philox.NUMBERS_PER_COUNTER)
            strides += [sizes.evaluate(stream.dims[-1], given), 1]  # It cannot draw a second time.
            start = self._locate(place, first, strides, philox.MOST_TRIED_AT_ANY_COST)
            place.missed += count - first.size
        else:
            shape = [sizes.evaluate(size, given) for size in stream.dims]
            kept.append([self._draw_flat(node, count).reshape(shape)])
            start = self._locate(place, kept[0][0], strides)
        place.next, place.is_known = start + count, True
        return start

    def _locate(
        self,
        place: _Place,
        drawn: np.ndarray,
        strides: Sequence[int],
        most: int = philox.MOST_TRIED,
    ) -> int:
        node = place.node
        start = place.next - drawn.size if place.is_known else place.next
        is_normal = node.type == "RandomStandardNormal"
        found = philox.locate(
            node.attr("seed"), node.attr("seed2"), is_normal, drawn, start, strides, most
        )
        if found is None:
            raise LostStream
        return found

    def take_back(self) -> None:
        """Undoes the last call of `starts`, as its run has been given up."""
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
