"""Writes the NodeDefs of a plan, and groups its collectives."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple, Sequence

import numpy as np

from graphsync import compat
from graphsync.compat import tf

ALL, CHIEF_ONLY, EXECUTORS = "all", "chief", "executors"
STEP_ID = "step_id"  # Whoever builds the collectives adds this node.
BUCKET_BYTES = 8 << 20


class Collective(NamedTuple):
    """It stands between nodes of the plan, and gives each output its name."""

    op: str  # "gather", "scatter" (of a sum), or how it reduces.
    inputs: list[str]
    dtypes: list[int]
    outputs: list[str]
    step_id: str | None  # In a loop, the step's id as it is seen there.


def attr_value(value: Any) -> Any:
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, np.ndarray):
        return tf.AttrValue(tensor=tf.make_tensor_proto(value))
    if isinstance(value, (str, bytes)):
        return tf.AttrValue(s=tf.compat.as_bytes(value))
    if isinstance(value, list):
        is_types = value and isinstance(value[0], tf.DType)
        return tf.AttrValue(
            list={"type": [v.as_datatype_enum for v in value]} if is_types else {"i": value}
        )
    field = {bool: "b", int: "i", float: "f"}.get(type(value), "shape")
    return tf.AttrValue(**{field: value})


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


class Writer:
    """`frames` are the loops that the next nodes are in."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.graphs = {who: tf.GraphDef() for who in (ALL, CHIEF_ONLY, EXECUTORS)}
        self.collectives: list[Collective] = []
        self.frames: tuple[str, ...] = ()
        self.in_turns: set[str] = set()  # The loops whose turns must not overlap.
        self._count = itertools.count()
        self._made: dict[Any, str] = {}
        self._enters: list[tuple[str, Any]] = []
        self._turns: dict[str, int] = {}
        # The most collectives on a path to each node. Two of one depth do not need each other.
        self._depths: dict[str, int] = collections.defaultdict(int)
        self._loop_depths: dict[str, int] = collections.defaultdict(int)
        self._buckets: dict[Any, tuple[Collective, int]] = {}

    def name(self, kind: str) -> str:
        return f"{self.prefix}graphsync/{kind}_{next(self._count)}"

    def add(
        self,
        kind: str,
        inputs: Sequence[str],
        name: str | None = None,
        who: str = ALL,
        like: Any = None,
        **attrs: Any,
    ) -> str:
        node = self.graphs[who].node.add()
        if like is not None:
            node.CopyFrom(like)
            del node.input[:]
            for key in (compat.COLOCATION, compat.OUTPUT_SHAPES):
                if key in node.attr:
                    del node.attr[key]
        node.name, node.op = name or self.name(kind), kind
        node.input.extend(inputs)
        if "frame_name" in attrs:
            self._enters.append((attrs["frame_name"], node))
            self._turns[attrs["frame_name"]] = attrs.pop("parallel_iterations", 1)
            attrs["frame_name"] = self.prefix + attrs["frame_name"]
        for key, value in attrs.items():
            node.attr[key].CopyFrom(attr_value(value))
        self._note_depth(node.name, self._depth(inputs))
        return node.name

    def _depth(self, inputs: Sequence[str]) -> int:
        return max([self._depths[node_of(each)] for each in inputs], default=0)

    def _note_depth(self, name: str, depth: int) -> None:
        self._depths[name] = max(depth, self._depths[name])
        for frame in self.frames:
            self._loop_depths[frame] = max(depth, self._loop_depths[frame])

    def note_exit(self, name: str, frame: str) -> None:
        """It follows all the turns of its loop."""
        self._note_depth(name, self._loop_depths[frame])

    def lift(self, tensor: str, dtype: Any, depth: int = 0) -> str:
        """Brings it from outside the loops, or from `depth` loops deep, into the present one."""
        frames = self.frames
        for count in range(depth + 1, len(frames) + 1):
            key = tensor, frames[:count]
            if key not in self._made:
                turns = self._turns.get(frames[count - 1], 1)
                self._made[key] = self.add(
                    "Enter",
                    [tensor],
                    T=dtype,
                    frame_name=frames[count - 1],
                    is_constant=True,
                    parallel_iterations=turns,
                )
            tensor = self._made[key]
        return tensor

    def outside(self, key: Any, dtype: Any, make: Any) -> str:
        """A value that is made once, outside all loops."""
        if key not in self._made:
            frames, self.frames = self.frames, ()
            self._made[key] = make()
            self.frames = frames
        return self.lift(self._made[key], dtype)

    def constant(self, value: Any, dtype: Any = tf.int32) -> str:
        def make() -> str:
            return self.add("Const", [], dtype=dtype, value=np.array(value, dtype.as_numpy_dtype))

        return self.outside((repr(value), dtype), dtype, make)

    def collective(
        self, op: str, inputs: Sequence[str], dtypes: Sequence[Any], nbytes: int, may_fuse: bool
    ) -> list[str]:
        depth, step_id = self._depth(inputs) + 1, None
        if self.frames:
            self.in_turns.update(self.frames)
            step_id = self.lift(self.prefix + STEP_ID, tf.float64)
        key = (op, depth) if may_fuse else None
        bucket, filled = self._buckets.get(key, (None, 0))
        if bucket is None or filled + nbytes > BUCKET_BYTES:
            bucket, filled = Collective(op, [], [], [], step_id), 0
            self.collectives.append(bucket)
        if may_fuse:
            self._buckets[key] = bucket, filled + nbytes
        outputs = [self.name(op) for _ in inputs]
        bucket.inputs.extend(inputs)
        bucket.dtypes.extend(dtype.as_datatype_enum for dtype in dtypes)
        bucket.outputs.extend(outputs)
        for name in outputs:
            self._note_depth(name, depth)
        return outputs

    def finish(self) -> None:
        for frame, node in self._enters:
            node.attr["parallel_iterations"].i = 1 if frame in self.in_turns else self._turns[frame]
