"""The backward pass does not run far ahead of the reductions."""

import re
import time
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import testing
from graphsync.runtime import api
from graphsync.testing import multiprocess
from graphsync.training import backpressure, buckets


def sgd():
    return tf.train.GradientDescentOptimizer(1.0)


class BackpressureTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(buckets, "BUCKET_BYTES", 1))

    @parameterized.parameters(("graphsync", 1), ("graphsync", 2), ("horovod", 2))
    @multiprocess()
    def test_gradients_wait_for_a_late_worker(self, library, cores):
        self.enter_context(mock.patch.object(api.current().task_server, "_cores", cores))
        computed = []

        @tf.custom_gradient
        def noted(value):
            def note(gradient):
                computed.append(time.monotonic())
                return gradient

            return tf.identity(value), lambda g: tf.reshape(tf.py_func(note, [g], tf.float32), [])

        weights = [tf.Variable(0.0) for _ in range(10)]
        loss = tf.add_n([noted(w * 1) * (i + gs.rank()) for i, w in enumerate(weights)])
        wrap = gs.DistributedOptimizer if library == "graphsync" else hvd.DistributedOptimizer
        train = wrap(sgd()).minimize(loss)
        with tf.Session(config=support.threads(4)) as sess:
            gs.initialize(sess)
            time.sleep(1.5 * gs.rank())
            began = time.monotonic()
            sess.run(train)
            self.assertSame(sess.run(weights), -np.arange(10) - 0.5)
        last_began = max(gs.allgather_object(began))
        self.assertLen(computed, 10)
        allowed = 1 if cores == 1 and api.current().group.native_path is not None else 2
        self.assertLessEqual(sum(moment < last_began for moment in computed), allowed)

    @parameterized.parameters(False, True)
    @multiprocess()
    def test_large_gradients_are_applied_one_by_one(self, use_resource):
        self.enter_context(mock.patch.object(backpressure, "_OVERLAP_BYTES", 0))
        x = tf.random_uniform([8, 256])
        for _ in range(12):
            w = tf.Variable(tf.random_normal([256, 256], stddev=0.1), use_resource=use_resource)
            x = tf.tanh(tf.matmul(x, w))
        train = gs.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.9)).minimize(x)

        def most_alive(sess, late):
            gs.barrier()
            time.sleep(0.3 * late)
            trace = tf.RunMetadata()
            sess.run(train, options=tf.RunOptions(trace_level="FULL_TRACE"), run_metadata=trace)
            starts = {
                node.node_name: node.all_start_micros
                for device in trace.step_stats.dev_stats
                for node in device.node_stats
                if re.search(r"/(Resource)?ApplyMomentum$|_grad/MatMul_1$", node.node_name)
            }
            self.assertLen(starts, 24)
            names = sorted(starts, key=starts.get)
            return max(np.cumsum([-1 if "Apply" in name else 1 for name in names]))

        with tf.Session(config=support.threads(1)) as sess:
            gs.initialize(sess)
            # TensorFlow promises no order, so one good step of a few is enough.
            for late in (0, gs.rank()):
                self.assertEqual(min(most_alive(sess, late) for _ in range(3)), 1)

    @multiprocess(timeout_secs=30)
    def test_a_long_loop_that_gives_several_buckets(self):
        weights = [tf.Variable([1.0]) for _ in range(4)]
        # With shapes unknown, the backward loop begins from zeros that have to be computed.
        factors = [tf.placeholder_with_default(weight, None) for weight in weights]

        def step(i, y):
            return i + 1, y + tf.reshape(tf.add_n(factors), [])

        _, loss = tf.while_loop(lambda i, _: i < 100, step, [0, 0.0])
        train = gs.DistributedOptimizer(sgd()).minimize(loss)
        with tf.Session() as sess:
            gs.initialize(sess)
            sess.run(train)
            self.assertSame(sess.run(weights), [[-99]] * 4)

    @parameterized.parameters(False, True)
    @multiprocess(deadlock_secs=2)
    def test_the_users_own_tensors_start_no_collective(self, v2):
        if v2:
            tf.enable_control_flow_v2()
            self.addCleanup(tf.disable_control_flow_v2)
        weights = [tf.Variable(1.0, use_resource=True) for _ in range(4)]
        loss = tf.constant(gs.rank() + 1.0)
        for weight in weights:
            step = lambda i, y, weight=weight: (i + 1, y * weight)  # noqa: E731
            loss = tf.while_loop(lambda i, _: i < 2, step, [0, loss])[1]
        own = tf.gradients(loss, weights)
        gs.reduce_gradients(own)

        class Showing(tf.train.GradientDescentOptimizer):
            def compute_gradients(self, *args, **kwargs):
                pairs = super().compute_gradients(*args, **kwargs)
                tf.summary.scalar("gradient", pairs[0][0])
                return pairs

        gs.DistributedOptimizer(Showing(1.0)).minimize(loss)
        train = gs.DistributedOptimizer(sgd()).minimize(loss)
        with gs.Session(support.threads(1)) as sess:
            gs.initialize(sess)
            if gs.is_chief():
                self.assertEqual(sess.run([loss, own, tf.summary.merge_all()])[:2], [1, [2] * 4])
            gs.barrier()
            sess.run(train)
            self.assertEqual(sess.run(weights), [-2] * 4)


if __name__ == "__main__":
    testing.main()
