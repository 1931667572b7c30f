"""Two workers use the given build of the C library in every way: in step, late, and failing."""

import gc
import multiprocessing
import random
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync.cluster.addresses import reserve_port
from graphsync.native import loader
from graphsync.runtime import api

SHAPES = [[], [0, 3], [5, 3], [150001]]


def run_a_graph(threads):
    fed, length = tf.placeholder(tf.float64, []), tf.placeholder(tf.int32, [])
    given = [
        tf.fill(shape, tf.cast(fed, dtype))
        for dtype in (tf.float16, tf.float32, tf.float64)
        for shape in SHAPES
    ]
    given += [tf.fill([length], fed), tf.cast(given[-1], tf.float32)]
    totals = [gs.allreduce(value, "sum") for value in given] + gs.allreduce(given, "sum")
    config = tf.ConfigProto(inter_op_parallelism_threads=threads, use_per_session_threads=True)
    with gs.Session(config) as sess:
        for step in range(100):
            time.sleep(0.03 * (random.random() < 0.05))
            differ = step % 10 == 9
            try:
                results = sess.run(totals, {fed: step + gs.rank(), length: 2 + differ * gs.rank()})
            except gs.MismatchError:
                assert differ
            else:
                assert not differ and all(np.all(result == 2 * step + 1) for result in results)
        handle = tf.get_default_graph().get_tensor_by_name("graphsync_allreduce/post:0")
        for _ in range(40):  # As runs that fail before they collect.
            sess.run(handle, {fed: 0})


def work(addresses, rank):
    gs.init(cluster={"worker": addresses}, job_name="worker", task_index=rank, timeout_secs=60)
    assert api.current().group.native_path is not None
    for threads in (1, 4):
        with tf.Graph().as_default():
            run_a_graph(threads)
        gc.collect()
    print("all is right", flush=True)


loader.LIBRARY = sys.argv[1]
with reserve_port() as first, reserve_port() as second:
    addresses = [f"127.0.0.1:{holder.getsockname()[1]}" for holder in (first, second)]
    workers = [multiprocessing.Process(target=work, args=(addresses, rank)) for rank in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
sys.exit(any(worker.exitcode for worker in workers))
