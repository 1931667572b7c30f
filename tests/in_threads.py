"""Workers as threads of this process, each with a real engine on plain memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import tensorflow.compat.v1 as tf

from graphsync.cluster.layout import Layout
from graphsync.cluster.options import Options
from graphsync.cluster.task_server import TaskServer
from graphsync.engine.engine import Engine
from graphsync.engine.reports import Members
from graphsync.runtime.group import Group
from graphsync.transport import shm
from graphsync.util import arrays, errors


def run(size, work, timeout_secs=30, deadlock_secs=10):
    """Calls `work(group)` in each worker, under a new graph. Gives what each returns or raises."""
    memory, groups = arrays.aligned_bytes(shm.segment_bytes(size)), []
    memory[:] = 0
    for rank in range(size):
        layout = Layout.numbered(rank, size, 0)
        group = Group(range(size), layout, TaskServer(layout, Options(), []), None)
        transport = shm.ShmTransport(memory, rank, size, True)
        members = Members(range(size), ["here"] * size)
        group.connection.engine = Engine(transport, members, timeout_secs, deadlock_secs)
        groups.append(group)

    def worker(group):
        threading.current_thread().name = "worker"  # Immediate calls pair by that too.
        try:
            with tf.Graph().as_default():
                return work(group)
        except (errors.Error, ValueError) as error:
            return error
        finally:
            group.engine.leave()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(worker, groups, timeout=2 * timeout_secs))


def session():
    """With its variables initialised, and threads of its own."""
    config = tf.ConfigProto(inter_op_parallelism_threads=2, use_per_session_threads=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes most of the time.
    sess = tf.Session(config=config)
    sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    return sess
