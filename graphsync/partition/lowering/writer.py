"""Writes the NodeDefs of a plan, and groups its collectives."""

from __future__ import annotations

import collections
import contextlib
import enum
import itertools
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

from graphsync import compat
from graphsync.compat import tf
from graphsync.partition import definitions
from graphsync.partition.definitions import Definition
from graphsync.partition.rules.worker import Ref

STEP_ID = "step_id"  # Whoever builds the collectives adds this node.
BUCKET_BYTES = 8 << 20


class Who(enum.Enum):
    """Which workers have a node."""

    ALL = enum.auto()
    CHIEF = enum.auto()
    EXECUTORS = enum.auto()


class Collective(NamedTuple):
    """A collective between nodes of the plan. Whoever loads the plan builds it."""

    op: str  # "gather", "scatter" (of a sum), "alltoall", or how it reduces.
    inputs: list[str]
    dtypes: list[int]
    outputs: list[str]
    step_id: str | None  # In a loop, the step's id as it is seen there.
    device: str  # That which the script has named for the tensors.


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def tensor_of(name: str, port: int) -> str:
    return f"{name}:{port}" if port else name


class Writer:
    """Collects NodeDefs. The next are in the loops `frames`, and by default on `device`."""

    def __init__(self, prefix: str, is_alone: bool = False) -> None:
        """A worker that `is_alone` needs no collectives."""
        self.prefix, self.is_alone = prefix, is_alone
        self.graphs = {who: tf.GraphDef() for who in Who}
        self.collectives: list[Collective] = []
        self.frames: tuple[str, ...] = ()
        self.device = ""
        self.colocation: Sequence[bytes] = ()
        self.in_turns: set[str] = set()  # The loops whose turns must not overlap.
        self._count = itertools.count()
        self._made: dict[Hashable, Ref] = {}
        self._enters: list[tuple[str, tf.NodeDef]] = []
        self._turns: dict[str, int] = {}
        # The most collectives on a path to each node. Two of one depth do not need each other.
        self._depths: dict[str, int] = {}
        self._loop_depths: dict[str, int] = collections.defaultdict(int)
        self._buckets: dict[Hashable, tuple[Collective, int]] = {}

    def name(self, op_type: str) -> str:
        return f"{self.prefix}graphsync/{op_type}_{next(self._count)}"

    def write(
        self, definition: Definition, name: str, inputs: Sequence[str], who: Who = Who.ALL
    ) -> tf.NodeDef:
        node = self.graphs[who].node.add()
        node.CopyFrom(definition.proto)
        node.name = name
        node.input.extend(inputs)
        if self.device and not definition.device:
            node.device = self.device
        if self.colocation:
            node.attr[compat.COLOCATION].list.s.extend(self.colocation)
        if definition.type.endswith("Enter"):
            frame = tf.compat.as_str(definition.attr("frame_name"))
            self._turns.setdefault(frame, definition.attr("parallel_iterations"))
            self._enters.append((frame, node))
        if self._depths:
            depth = self._depth(inputs)
            if definition.type.endswith("Exit"):  # It follows all the turns of its loop.
                depth = self._loop_depths[self.frames[-1]]
            if depth:
                self._note_depth(name, depth)
        return node

    def outputs(
        self,
        op_type: str,
        *inputs: Ref | int | list[int],
        name: str | None = None,
        who: Who = Who.ALL,
        after: Sequence[str] = (),
        **attrs: Any,
    ) -> list[Ref]:
        """Adds an op that waits for the nodes `after`. Plain numbers become int32 constants."""
        given = [each if isinstance(each, Ref) else self.constant(each) for each in inputs]
        definition = definitions.define(op_type, tuple(each.dtype for each in given), **attrs)
        name = name or self.name(op_type)
        names = [each.name for each in given] + ["^" + node_of(each) for each in after]
        self.write(definition, name, names, who)
        return [Ref(tensor_of(name, port), dtype) for port, dtype in enumerate(definition.dtypes)]

    def op(self, op_type: str, *inputs: Ref | int | list[int], **options: Any) -> Ref:
        return self.outputs(op_type, *inputs, **options)[0]

    def act(self, op_type: str, *inputs: Ref, name: str | None = None, **options: Any) -> str:
        """Adds an op for its effect, and returns its name."""
        name = name or self.name(op_type)
        self.outputs(op_type, *inputs, name=name, **options)
        return name

    def cast(self, tensor: Ref, dtype: tf.DType) -> Ref:
        return tensor if tensor.dtype.base_dtype == dtype else self.op("Cast", tensor, DstT=dtype)

    def placeholder(
        self, dtype: tf.DType, dims: Sequence[int | None] | None, who: Who = Who.ALL
    ) -> Ref:
        name = self.name("Placeholder")
        definition = definitions.define("Placeholder", (), dtype=dtype)
        self.write(definition.changed(shape=tf.TensorShape(dims)), name, (), who)
        return Ref(name, dtype)

    @contextlib.contextmanager
    def placed(
        self, frames: tuple[str, ...], device: str = "", colocation: Sequence[bytes] = ()
    ) -> Iterator[None]:
        before = self.frames, self.device, self.colocation
        self.frames, self.device, self.colocation = frames, device, colocation
        yield
        self.frames, self.device, self.colocation = before

    def _depth(self, inputs: Sequence[str]) -> int:
        depth, depths = 0, self._depths
        for name in inputs:
            found = depths.get(node_of(name) if ":" in name or name[0] == "^" else name, 0)
            if found > depth:
                depth = found
        return depth

    def _note_depth(self, name: str, depth: int) -> None:
        self._depths[name] = max(depth, self._depths.get(name, 0))
        for frame in self.frames:
            self._loop_depths[frame] = max(depth, self._loop_depths[frame])

    def lift(self, tensor: Ref, depth: int = 0) -> Ref:
        """Brings a tensor that is `depth` loops deep into the present loop."""
        for count in range(depth + 1, len(self.frames) + 1):
            frames = self.frames[:count]
            if (tensor, frames) not in self._made:
                with self.placed(frames):
                    self._made[tensor, frames] = self.op(
                        "Enter",
                        tensor,
                        frame_name=frames[-1],
                        is_constant=True,
                        parallel_iterations=self._turns[frames[-1]],
                    )
            tensor = self._made[tensor, frames]
        return tensor

    def outside(self, key: Hashable, make: Callable[[], Ref]) -> Ref:
        """A value that is made once, outside all loops."""
        if key not in self._made:
            with self.placed(()):
                self._made[key] = make()
        return self.lift(self._made[key])

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> Ref:
        def make() -> Ref:
            name = self.name("Const")
            self.write(definitions.constant(value, dtype), name, ())
            return Ref(name, dtype)

        return self.outside((repr(value), dtype), make)

    def collective(
        self, op: str, inputs: Sequence[Ref], nbytes: int = 0, bucket_key: Hashable = None
    ) -> list[Ref]:
        """Adds a collective.

        Those with the same `bucket_key` run or do not run together, and so may travel as one.
        """
        if self.is_alone:
            return list(inputs)
        depth, step_id = self._depth([each.name for each in inputs]) + 1, None
        if self.frames:
            self.in_turns.update(self.frames)
            step_id, bucket_key = self.lift(Ref(self.prefix + STEP_ID, tf.float64)).name, None
        key = op, depth, bucket_key, self.device
        bucket, filled = self._buckets.get(key, (None, 0))
        if bucket is None or filled + nbytes > BUCKET_BYTES:
            bucket, filled = Collective(op, [], [], [], step_id, self.device), 0
            self.collectives.append(bucket)
        if bucket_key is not None:
            self._buckets[key] = bucket, filled + nbytes
        outputs = [Ref(self.name(op), each.dtype.base_dtype) for each in inputs]
        for given, output in zip(inputs, outputs):
            bucket.inputs.append(given.name)
            bucket.dtypes.append(output.dtype.as_datatype_enum)
            bucket.outputs.append(output.name)
            self._note_depth(output.name, depth)
        return outputs

    def finish(self) -> None:
        for frame, node in self._enters:
            node.attr["frame_name"].s = (self.prefix + frame).encode()
            node.attr["parallel_iterations"].i = 1 if frame in self.in_turns else self._turns[frame]
