"""Reads and writes TensorFlow's checkpoints a few tensors, or a few rows, at a time."""

from __future__ import annotations

import contextlib
import os
import uuid
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from graphsync.auto import bundles
from graphsync.compat import tf


class Entry(NamedTuple):
    """A tensor's name in a checkpoint, and which slice of it is meant: "4 5 0,2:-", or none."""

    key: bytes
    spec: bytes

    def rows(self, shape: Sequence[int], first: int, end: int) -> Entry:
        """The entry for some rows of this entry's tensor, which has that shape."""
        if self.spec:
            *whole, extents = self.spec.decode().split()
        else:
            whole, extents = list(map(str, shape)), ":".join(["-"] * len(shape))
        own, *others = extents.split(":")
        offset = 0 if own == "-" else int(own.partition(",")[0])
        spec = " ".join([*whole, ":".join([f"{offset + first},{end - first}", *others])])
        return Entry(self.key, spec.encode())


@contextlib.contextmanager
def scratch_session() -> Iterator[tf.Session]:
    """A Session on the CPU, for a new graph that runs a few times."""
    config = tf.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with tf.Graph().as_default(), contextlib.closing(tf.Session(config=config)) as sess:
        yield sess


def restore(prefix: bytes, entries: Sequence[Entry], dtypes: Sequence[tf.DType]) -> list[Any]:
    if not entries:
        return []
    keys, specs = map(list, zip(*entries))
    with scratch_session() as sess:
        given = {"tensor_names": keys, "shape_and_slices": specs, "dtypes": list(dtypes)}
        return sess.run(tf.raw_ops.RestoreV2(prefix=prefix, **given))


def check(
    prefix: bytes,
    entries: Sequence[Entry],
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[tf.DType],
) -> None:
    """Raises what a restore of all of them at once would, before any variable has changed."""
    reader = tf.train.NewCheckpointReader(prefix)
    stored, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    for entry, shape, dtype in zip(entries, shapes, dtypes):
        key = entry.key.decode()
        if key not in stored or types[key] != dtype:
            restore(prefix, [entry], [dtype])  # It fails before it reads.
        wanted = list(map(int, entry.spec.split()[:-1])) or list(shape)
        if list(stored[key]) != wanted:
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f"Assign requires shapes of both tensors to match. lhs shape= {wanted} "
                f"rhs shape= {list(stored[key])}, for {key}",
            )


class RowReader:
    """Reads one tensor of a checkpoint, whose runs of rows are asked for in order."""

    def __init__(
        self, prefix: bytes, entry: Entry, shape: Sequence[int], dtype: tf.DType, most_bytes: float
    ) -> None:
        """It holds about `most_bytes` at once."""
        self._prefix, self._entry, self._shape, self._dtype = prefix, entry, shape, dtype
        self._row_bytes = int(np.prod(shape[1:])) * dtype.size
        self._at_once = int(most_bytes // self._row_bytes)
        self._first, self._rows = 0, np.empty(0)

    def read(self, first: int, end: int) -> np.ndarray:
        if end > self._first + len(self._rows):
            self._rows = np.empty(0)
            last = min(self._shape[0], max(end, first + self._at_once))
            self._first, self._rows = first, self._load(first, last)
        rows = self._rows[first - self._first : end - self._first]
        if end == self._shape[0]:
            self._rows = np.empty(0)
        return rows

    def _load(self, first: int, end: int) -> np.ndarray:
        entry = self._entry
        if end - first < self._shape[0]:
            # To give a slice of a tensor that was saved whole, TensorFlow would read all of it.
            place = None if entry.spec else bundles.place_of(self._prefix.decode(), entry.key)
            if place is not None:
                with tf.io.gfile.GFile(place.path, "rb") as file:
                    file.seek(place.offset + first * self._row_bytes)
                    data = file.read((end - first) * self._row_bytes)
                return np.frombuffer(data, self._dtype.as_numpy_dtype).reshape(
                    end - first, *self._shape[1:]
                )
            entry = entry.rows(self._shape, first, end)
        return restore(self._prefix, [entry], [self._dtype])[0]


class Writer:
    """Writes a checkpoint: each `add` writes a bundle into a new folder, and `finish` merges them.

    So nothing under the prefix changes before all the values are on the disk.
    """

    def __init__(self, prefix: bytes) -> None:
        self._prefix = prefix
        self._parts: list[bytes] = []
        self._folder = b"%s_temp_%s" % (prefix, uuid.uuid4().hex.encode())

    def add(self, entries: Sequence[Entry], values: Sequence[np.ndarray]) -> None:
        tf.io.gfile.makedirs(self._folder)
        self._parts.append(os.path.join(self._folder, b"part-%d" % len(self._parts)))
        keys, specs = map(list, zip(*entries))
        with scratch_session() as sess:
            fed = [tf.placeholder(tf.as_dtype(value.dtype)) for value in values]
            given = {"tensor_names": keys, "shape_and_slices": specs, "tensors": fed}
            sess.run(tf.raw_ops.SaveV2(prefix=self._parts[-1], **given), dict(zip(fed, values)))

    def finish(self) -> None:
        with scratch_session() as sess:
            given = {"checkpoint_prefixes": self._parts, "destination_prefix": self._prefix}
            sess.run(tf.raw_ops.MergeV2Checkpoints(delete_old_dirs=True, **given))

    def abandon(self) -> None:
        if tf.io.gfile.exists(self._folder):
            tf.io.gfile.rmtree(self._folder)
