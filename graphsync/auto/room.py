"""How much memory a step may use: the limit, less what the worker holds already."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphsync import compat
from graphsync.cluster import memory
from graphsync.compat import BaseSession, Graph, tf
from graphsync.ops import variables
from graphsync.partition.memory import footprint
from graphsync.partition.memory.footprint import Device
from graphsync.partition.memory.segments import Room

# For CUDA's context, and for the libraries that bypass TensorFlow's pool.
_CARD_RESERVE = 512 << 20
_HOST_RESERVE = 24 << 20  # For the stacks and buffers of threads, and the code of kernels.
# A step needs this much more than its tensors, as an allocator cannot use every gap between them.
_MALLOC_OVERHEAD, _POOL_OVERHEAD, _CARD_OVERHEAD = 1.08, 1.35, 1.1
_WITH_GAPS = 2.5  # How many times its tensors a step may take of glibc's heaps.


class Reading(NamedTuple):
    """The state of the memory that limits a Session's steps: its card's, or else the host's."""

    device: Device
    limit: float
    used: float
    overhead: float
    host_room: float = math.inf  # Beside a card.

    def room(self, reserved: float = 0) -> Room:
        """What a step may use, with `reserved` bytes of the host set aside."""
        if self.device is footprint.GPU:
            return Room((self.limit - self.used) / self.overhead, self.host_room - reserved)
        return Room((self.limit - self.used - reserved) / self.overhead)

    def is_tight_for(self, nbytes: float, reserved: float = 0) -> bool:
        """Whether a step whose tensors take so much fits only if malloc leaves no gaps."""
        return self.device is footprint.CPU and _WITH_GAPS * nbytes > self.room(reserved).device

    def limit_for(self, nbytes: float, reserved: float = 0) -> float:
        """The limit under which a step would have so much room."""
        needed = self.used + self.overhead * nbytes
        if self.device is footprint.GPU:  # The reverse of `pool_within`.
            return needed + min(_CARD_RESERVE, needed / 3)
        return needed + reserved


def pool_within(limit: int) -> float:
    """How much of so many bytes of a card TensorFlow's pool may have."""
    return limit - min(_CARD_RESERVE, limit / 4)


def of_empty_card(pool: float) -> Reading:
    return Reading(footprint.GPU, pool, 0, _CARD_OVERHEAD)


class Limit:
    """A worker's limit on memory: that of --memory, or else what is at hand."""

    def __init__(self, given: int | None, local_workers: int) -> None:
        self.given, self._local_workers = given, local_workers
        self._pooled = 0  # What TensorFlow has kept of earlier steps, and will use again.

    def note_step(self, resident_before: int) -> None:
        """Notes what TensorFlow's allocator for oneDNN has kept of a step, which it will reuse."""
        if compat.has_cpu_pool():
            memory.give_back_freed()
            self._pooled += max(0, memory.resident_bytes() - resident_before)

    def note_freed(self, nbytes: float) -> None:
        """Variables have given so many bytes back to that allocator, or if negative, taken them."""
        if compat.has_cpu_pool():
            self._pooled = max(0, self._pooled + int(nbytes))

    def configure(self, config: tf.ConfigProto, card_bytes: int) -> None:
        """Keeps TensorFlow's pool on a card of that size within the limit."""
        if self.given is not None:
            fraction = config.gpu_options.per_process_gpu_memory_fraction or 1.0
            if self._pool_bytes() < fraction * card_bytes:
                config.gpu_options.per_process_gpu_memory_fraction = self._pool_bytes() / card_bytes

    def _pool_bytes(self) -> float:
        return math.inf if self.given is None else pool_within(self.given)

    def read(self, sess: BaseSession, trims: bool = False, absent: float = 0) -> Reading:
        """The state of the memory that limits this Session.

        If it `trims`, what malloc has kept of earlier steps goes back to the system first.
        `absent` are the bytes of the graph's variables that this worker does not hold.
        """
        if trims:
            memory.give_back_freed()
        resident, share = memory.resident_bytes(), memory.free_bytes() / self._local_workers
        pool = compat.pool_bytes(sess)
        if pool is not None:
            limit, used = min(pool, self._pool_bytes()), max(0, _bytes_on_card(sess.graph) - absent)
            return Reading(footprint.GPU, limit, used, _CARD_OVERHEAD, share)
        overhead = _POOL_OVERHEAD if compat.has_cpu_pool() else _MALLOC_OVERHEAD
        limit = min(resident + share, self.given or math.inf)
        return Reading(footprint.CPU, limit, resident - self._pooled + _HOST_RESERVE, overhead)


def _bytes_on_card(graph: Graph) -> int:
    keys = tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES
    held = {variable.op for key in keys for variable in graph.get_collection(key)}
    return sum(variables.bytes_held_by(op) for op in held if "CPU" not in op.device.upper())
