"""Runs jobs across hosts: the conformance tests, traffic, a ps; then ends as it is told to."""

import os
import signal
import socket
import sys
import time
import unittest
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parent.parent))
import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from mpi4py import MPI
from transport import conformance_test

import graphsync as gs
from graphsync.cluster import addresses
from graphsync.runtime import api


def bytes_sent():
    return int(Path("/proc/self/net/dev").read_text().split("eth0:")[1].split()[8])


class TieredTest(conformance_test.ManyWorkers, support.TestCase):
    backend = "mpi"
    test_a_timeout_names_who_is_awaited = None  # Failing a job is for the end.

    def setUp(self):
        super().setUp()
        support.rejoin()

    def test_each_byte_crosses_once_each_way(self):
        values = np.ones(4 << 20, np.float32)
        gs.barrier()
        before = bytes_sent()
        gs.allreduce(values)
        gs.barrier()
        self.assertBetween((bytes_sent() - before) / values.nbytes, 0.95, 1.1)

    def test_sharding_sends_no_more(self):
        def sent(**options):
            with tf.Graph().as_default(), gs.Session() as sess:
                weights = [tf.Variable(tf.ones([n])) for n in (1 << 20, 3, 77777, 1 << 19)]
                loss = tf.add_n([tf.nn.l2_loss(w - gs.rank()) for w in weights])
                train = gs.DistributedOptimizer(tf.train.AdamOptimizer(), **options).minimize(loss)
                gs.initialize(sess)
                before = bytes_sent()
                for step in range(4):
                    time.sleep(0.1 * (step == gs.rank()))  # The engine takes over.
                    sess.run(train)
                gs.barrier()
                return bytes_sent() - before, np.concatenate(sess.run(weights))

        (usual, wanted), (sharded, found) = sent(), sent(shard=True)
        self.assertClose(found, wanted, 1e-6)
        # The host with one worker sends three shares of each gradient, and one of each weight.
        self.assertBetween(sharded / usual, 0.9, 1.05)

    def test_the_same_without_mpi(self):
        with addresses.reserve_port() as holder, mock.patch.dict(
            os.environ, GRAPHSYNC_KEY=40 * "k"
        ):
            address = f"10.77.0.{1 + int(socket.gethostname()[-1])}:{holder.getsockname()[1]}"
            cluster = {"worker": gs.allgather_object(address)}
            support.rejoin(cluster=cluster, job_name="worker", task_index=gs.rank())
        self.assertEqual(gs.backend(), "grpc")
        self.assertIsNotNone(api.current().group.native_path)
        self.test_each_byte_crosses_once_each_way()
        self.test_sharding_sends_no_more()

    def test_training_on_a_ps(self):
        support.rejoin(num_ps=1, block_ps=False)
        self.assertStartsWith(gs.cluster_spec().job_tasks("ps")[0], "10.77.0.2:")
        if not gs.is_ps():
            sgd = tf.train.GradientDescentOptimizer
            models.assert_equals_one_process(
                lambda x, ids, wrap: wrap(sgd(0.1)).minimize(models.embedding(x, ids))
            )


if sys.argv[1] == "conform":
    result = unittest.TextTestRunner(failfast=True).run(
        unittest.defaultTestLoader.loadTestsFromTestCase(TieredTest)
    )
    if not result.wasSuccessful():
        sys.exit(1)
    print(f"passed {result.testsRun} tests", flush=True)
support.rejoin(timeout_secs=4 if sys.argv[1] == "cut" else 60)
place = f"{socket.gethostname()}, {gs.local_rank()} of {gs.local_size()}"
print(f"on {place}, with {os.environ['GREETING']}", flush=True)
MPI.COMM_WORLD.Barrier()
for step in range(10**6):
    gs.allreduce(np.ones(100000))
    if step == 5 and gs.rank() == gs.size() - 1:
        print("training", flush=True)
        if sys.argv[1] == "conform":
            os.kill(os.getpid(), signal.SIGKILL)
