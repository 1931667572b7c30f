"""Prints the most messages and bytes that any rank sends in a steady step, as Open MPI counts them.

Usage: count_messages.py [tensorflow]. Without that word it calls the native path's C directly.
"""

import ctypes
import json
import os
import sys
import time

os.environ.update(OMPI_MCA_pml="ob1,monitoring", OMPI_MCA_pml_monitoring_enable="1")
if sys.argv[1:]:
    import tensorflow.compat.v1 as tf

    import graphsync as gs
else:
    import no_tensorflow as gs

import numpy as np
from mpi4py import MPI

from graphsync.native import loader

WORLD, STEPS = MPI.COMM_WORLD, 4
mpi = ctypes.CDLL(MPI.__file__)


def counter(name):
    """A function that reads one of MPI's performance variables, with a cell for each peer."""
    index, count, session, handle = ctypes.c_int(), ctypes.c_int(), *map(ctypes.c_void_p, (0, 0))
    assert any(not mpi.MPI_T_pvar_get_index(name, kind, ctypes.byref(index)) for kind in range(10))
    assert not mpi.MPI_T_pvar_session_create(ctypes.byref(session))
    world = ctypes.c_void_p(MPI._addressof(WORLD))
    assert not mpi.MPI_T_pvar_handle_alloc(
        session, index, world, ctypes.byref(handle), ctypes.byref(count)
    )
    assert not mpi.MPI_T_pvar_start(session, handle)

    def read():
        cells = np.zeros(count.value, np.int64)
        assert not mpi.MPI_T_pvar_read(session, handle, ctypes.c_void_p(cells.ctypes.data))
        return cells

    return read


def through_the_engine(values):
    return lambda: gs.allreduce(values, "sum")


def through_a_graph(values):
    fed = tf.placeholder(tf.float32, values.shape)
    total, sess = gs.allreduce(fed, "sum"), tf.Session()
    return lambda: sess.run(total, {fed: values})


def through_c(values):
    """The calls that path.c makes for one allreduce."""
    library, path = loader.find()[0], gs.current().group.native_path._path
    group = ctypes.byref(path.group)

    def step():
        out, offer, vote = (
            np.empty_like(values),
            (ctypes.c_uint64 * 1024)(1, 7),
            (ctypes.c_uint64 * 6)(),
        )
        array = ctypes.byref(loader.Array(values.ctypes.data, out.ctypes.data, out.nbytes, 1, 1, 0))
        assert library.graphsync_mpi_arrive(
            group, offer, ctypes.c_int64(1 << 62), ctypes.c_int64(1)
        )
        assert not library.graphsync_mpi_vote(group, vote, array, ctypes.c_int64(1))
        assert not (vote[5] and library.graphsync_mpi_reduce(group, array, ctypes.c_int64(1)))
        return out

    return step


def measure(way, length):
    """The least of a few steps, as one in which a rank is late is not steady."""
    step, costs = way(np.full(length, WORLD.rank, np.float32)), []
    for _ in range(STEPS * (5 if way is through_a_graph else 1)):
        before = messages().sum(), sizes().sum()
        result = step()
        cost = int(messages().sum() - before[0]), int(sizes().sum() - before[1])
        assert (result == sum(range(WORLD.size))).all()
        wait(WORLD.Ibarrier())
        costs.append(tuple(map(max, zip(*WORLD.allgather(cost)))))
    return min(costs)


def wait(request):
    while not request.Test():
        time.sleep(0.0002)


assert not mpi.MPI_T_init_thread(MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
messages, sizes = (counter(b"pml_monitoring_messages_" + name) for name in (b"count", b"size"))
gs.init(backend="mpi")
if sys.argv[1:]:
    tf.disable_v2_behavior()
    tf.Variable([1.0])
    gs.initialize(tf.Session())
report = {"peers after init": max(WORLD.allgather(int(np.count_nonzero(messages()))))}
for name, way in [("engine", through_the_engine), ("native", sys.argv[1:] and through_a_graph)]:
    for label, length in [("16 bytes", 4), ("4 MB", 1 << 20)]:
        report[f"{name}, {label}"] = measure(way or through_c, length)
if WORLD.rank == 0:
    print("COUNTS", json.dumps(report))
