"""The ways of averaging gradients that the benchmarks compare.

Each is a context manager that gives a Contender. Outside its turns, it has no thread that takes
CPU time from the others.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
from typing import Any, Callable, ContextManager, Iterator, NamedTuple
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from common import one_thread, stock_server
from mpi4py import MPI

import graphsync as gs
from graphsync.cluster import addresses, host, keys
from graphsync.cluster.layout import Layout
from graphsync.training.buckets import join, split

WORLD = MPI.COMM_WORLD
_instance_keys = itertools.count(1)


class Contender(NamedTuple):
    wrap: Callable[[Any], Any]  # For an optimizer.
    turn: Callable[[], ContextManager[Any]] = contextlib.nullcontext  # Build and run inside one.
    target: str = ""
    averages: bool = True
    after_step: Callable[[], Any] = lambda: None


def _reducing(reduce: Callable[[list[Any]], list[Any]]) -> Callable[[Any], Any]:
    def wrap(optimizer: Any) -> Any:
        compute = optimizer.compute_gradients

        def compute_and_reduce(*args: Any, **kwargs: Any) -> list[Any]:
            gradients, variables = zip(*compute(*args, **kwargs))
            return list(zip(reduce(list(gradients)), variables))

        optimizer.compute_gradients = compute_and_reduce
        return optimizer

    return wrap


def _flat(reduce: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[Any], Any]:
    def reduce_joined(gradients: list[Any]) -> list[Any]:
        tensors = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return split(reduce(join(tensors)), tensors)

    return _reducing(reduce_joined)


@contextlib.contextmanager
def nothing(**fields: Any) -> Iterator[Contender]:
    host.keep_freed_memory()  # As graphsync does, so that this is a floor for it.
    yield Contender(lambda optimizer: optimizer, averages=False, **fields)


@contextlib.contextmanager
def graphsync(backend: str = "auto", separately: bool = False, **env: str) -> Iterator[Contender]:
    with mock.patch.dict(os.environ, env):
        gs.init(backend=backend)
    one_by_one = _reducing(
        lambda gradients: [gs.allreduce(tf.convert_to_tensor(g)) for g in gradients]
    )
    yield Contender(one_by_one if separately else gs.DistributedOptimizer)
    gs.shutdown()


@contextlib.contextmanager
def without_mpi() -> Iterator[Contender]:
    """As under TF_CONFIG or Ray. MPI only hands the addresses and the key round."""
    theirs = WORLD.allgather((host.my_host_info().host, addresses.my_interfaces()))
    address = addresses.choose_address(theirs[WORLD.rank][0], dict(theirs))
    with addresses.reserve_port() as holder:
        workers = WORLD.allgather(f"{address}:{holder.getsockname()[1]}")
        with mock.patch.dict(os.environ, {keys.VARIABLE: WORLD.bcast(secrets.token_hex(32))}):
            gs.init(cluster={"worker": workers}, job_name="worker", task_index=WORLD.rank)
    yield Contender(gs.DistributedOptimizer)
    gs.shutdown()


@contextlib.contextmanager
def sharded() -> Iterator[Contender]:
    with graphsync():
        yield Contender(functools.partial(gs.DistributedOptimizer, shard=True))


@contextlib.contextmanager
def horovod(**env: str) -> Iterator[Contender]:
    import horovod.tensorflow as hvd

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        with mock.patch.dict(os.environ, env):
            hvd.init()
        yield
        WORLD.Barrier()
        hvd.shutdown()

    yield Contender(hvd.DistributedOptimizer, turn)


@contextlib.contextmanager
def flat_mpi() -> Iterator[Contender]:
    def mean(values: np.ndarray) -> np.ndarray:
        total = np.empty_like(values)
        WORLD.Allreduce(values, total)
        total /= WORLD.size
        return total

    yield Contender(_flat(lambda joined: tf.py_func(mean, [joined], tf.float32)))


def _ring_server() -> Any:
    layout = Layout.numbered(WORLD.rank, WORLD.size, 0)
    config = one_thread()
    config.experimental.collective_group_leader = layout.workers[0].device
    with addresses.reserve_port() as holder:
        everyone = WORLD.allgather(f"127.0.0.1:{holder.getsockname()[1]}")
        layout.addresses = dict(zip(layout.tasks, everyone))
        started = stock_server(layout.jobs(), *layout.me, config)
    WORLD.Barrier()
    return started


@contextlib.contextmanager
def ring() -> Iterator[Contender]:
    def mean(joined: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(
            input=joined,
            group_size=WORLD.size,
            group_key=1,
            instance_key=next(_instance_keys),
            ordering_token=[],
            merge_op="Add",
            final_op="Div",
            communication_hint="ring",
        )

    started = _ring_server()
    yield Contender(_flat(mean), target=started.target)


ALL = {
    "no communication": nothing,
    # No synchronous step can be faster: it takes as long as that of the slowest rank.
    "barrier only": functools.partial(nothing, after_step=WORLD.Barrier),
    "graphsync": graphsync,
    "graphsync, NumPy": functools.partial(graphsync, GRAPHSYNC_KERNEL="0"),
    "graphsync, timeline": functools.partial(graphsync, GRAPHSYNC_TIMELINE=os.devnull),
    "graphsync, host": functools.partial(graphsync, "host"),
    "graphsync, mpi": functools.partial(graphsync, "mpi"),
    "graphsync, grpc": functools.partial(graphsync, "grpc"),
    "graphsync, op by op": functools.partial(graphsync, separately=True),
    "graphsync, no MPI": without_mpi,
    "graphsync, sharded": sharded,
    "Horovod": horovod,
    **{
        f"Horovod, cycle {ms} ms": functools.partial(horovod, HOROVOD_CYCLE_TIME=ms)
        for ms in ("0", "0.1", "0.5", "5")
    },
    "TensorFlow ring": ring,
    "flat MPI.Allreduce": flat_mpi,
}
