"""What a port by hand gets by default: one process's result, or an error that says why not."""

import itertools
import os
import time
import unittest
from unittest import mock

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import testing
from graphsync.testing import multiprocess
from training.legacy_test import HAS_LAYERS
from training.sharding_test import HandWritten, lamb

SGD = tf.train.GradientDescentOptimizer


class SparseTest(support.TestCase):
    @parameterized.parameters(0, 1)
    def test_a_clip_sees_the_repeated_rows_of_one_process(self, ps):
        multiprocess(2, ps)(SparseTest.clip)(self)

    def clip(self):
        for way in ("optimizer", "reduce_gradients"):

            def build(x, ids, wrap, way=way):
                optimizer, loss = wrap(SGD(1.0)), models.embedding(x, ids % 3)
                pairs = (optimizer if way == "optimizer" else SGD(1.0)).compute_gradients(loss)
                if way == "reduce_gradients" and wrap is gs.DistributedOptimizer:
                    pairs = gs.reduce_gradients(pairs)
                gradients, owners = zip(*pairs)
                clipped, _ = tf.clip_by_global_norm(gradients, 0.01)
                return optimizer.apply_gradients(zip(clipped, owners))

            models.assert_equals_one_process(build)


def by_hand(x, mean, variance):
    found = tf.nn.moments(x, [0])
    moves = [tf.assign(v, 0.5 * v + 0.5 * new) for v, new in zip((mean, variance), found)]
    return (x - found[0]) * tf.rsqrt(found[1] + 1e-3), moves


def fused(x, mean, variance):
    given = x[:, None, None], tf.ones([5]), tf.zeros([5])
    y, *found = tf.nn.fused_batch_norm(*given)
    return y[:, 0, 0], [v.assign_sub((v - new) * 0.5) for v, new in zip((mean, variance), found)]


class StatisticsTest(support.TestCase):
    @parameterized.parameters("by_hand", "fused")
    @multiprocess()
    def test_moving_statistics_cover_all_rows_and_other_state_stays_apart(self, name):
        x = tf.placeholder(tf.float32, [None, 5])
        mean, variance, state = (tf.Variable(tf.zeros([5]), trainable=False) for _ in range(3))
        y, moves = globals()[name](x, mean, variance)
        moves.append(state.assign(0.5 * state + x[0]))
        loss = tf.reduce_mean(y * tf.Variable(1.0) + state)
        train = [gs.DistributedOptimizer(SGD(0.1)).minimize(loss), *moves]
        wanted, own = np.zeros(5), np.zeros(5)
        with gs.Session() as sess:
            gs.initialize(sess)
            for step in range(3):
                rows = models.batch(step)[0]
                sess.run(train, {x: support.mine(rows)})
                wanted, own = (wanted + rows.mean(0)) / 2, own / 2 + support.mine(rows)[0]
                self.assertClose(sess.run([mean, state]), [wanted, own])
            self.assertSameEverywhere(sess.run(variance))

    @unittest.skipUnless(HAS_LAYERS, "needs tf-keras")
    @parameterized.parameters(0, 1)
    def test_tensorflows_own_layers(self, ps):
        multiprocess(2, ps)(StatisticsTest.layers)(self)

    def layers(self):
        self.addCleanup(tf.disable_control_flow_v2)
        for is_v2, is_resource, is_fused, is_fed in itertools.product((False, True), repeat=4):
            if is_v2 and not (is_resource and is_fed):
                continue  # A v2 cond takes no ref variable, and a constant flag makes no cond.
            if is_v2:
                tf.enable_control_flow_v2()
            with tf.Graph().as_default(), tf.device(gs.replica_device_setter()):
                tf.get_variable_scope().set_use_resource(is_resource)
                rows = np.random.RandomState(0).normal(size=(8, 2, 2, 3)).astype(np.float32)
                training = tf.placeholder_with_default(True, []) if is_fed else True
                y = tf.layers.batch_normalization(
                    tf.constant(support.mine(rows)), momentum=0.5, training=training, fused=is_fused
                )
                with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                    train = gs.DistributedOptimizer(SGD(0.1)).minimize(tf.nn.l2_loss(y))
                with gs.Session() as sess:
                    gs.initialize(sess)
                    sess.run(train)
                    mean, variance = sess.run(tf.global_variables()[2:])
                self.assertClose(mean, rows.mean((0, 1, 2)) / 2)
                self.assertSameEverywhere(variance)

    @multiprocess()
    def test_a_layer_after_a_collective_has_statistics_of_its_own_rows(self):
        rows = models.batch(0)[0]
        mean, variance = (tf.Variable(tf.zeros([5]), trainable=False) for _ in range(2))
        x = tf.constant(support.mine(rows)) + gs.allreduce(tf.zeros([5]))
        y, moves = by_hand(x, mean, variance)
        train = gs.DistributedOptimizer(SGD(0.1)).minimize(tf.reduce_mean(y * tf.Variable(1.0)))
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run([train, moves])
            self.assertClose(sess.run(mean), rows.mean(0) / 2)

    @parameterized.parameters(1, 2)
    @multiprocess(2, 1)
    def test_those_on_a_ps_cover_all_rows_of_every_pass(self, passes):
        with tf.device(gs.replica_device_setter()):
            x = tf.placeholder(tf.float32, [None, 5])
            mean, variance = (tf.Variable(tf.zeros([5]), trainable=False) for _ in range(2))
            y, moves = by_hand(x, mean, variance)
            optimizer = gs.DistributedOptimizer(SGD(0.1), accumulate=passes)
            train = [optimizer.minimize(tf.reduce_mean(y * tf.Variable(1.0))), *moves]
            reset = mean.assign(tf.ones([5]))
        wanted, trace = np.zeros(5), tf.RunMetadata()
        with gs.Session() as sess:
            gs.initialize(sess)
            for step in range(6):
                if step == 4:
                    wanted = sess.run(reset)
                    gs.barrier()
                rows = models.batch(step)[0]
                tracing = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), trace
                sess.run(train, {x: support.mine(rows)}, *(tracing if step in (0, 3) else ()))
                wanted = (wanted + rows.mean(0)) / 2
                if step % 2:
                    self.assertClose(sess.run(mean), wanted)
                    gs.barrier()
        if gs.is_chief():
            self.assertNotEmpty(trace.step_stats.dev_stats)

    @multiprocess()
    def test_a_worker_with_no_rows_or_that_has_joined_does_not_count(self):
        x = tf.placeholder(tf.float32, [None, 5])
        mean, variance = (tf.Variable(tf.zeros([5]), trainable=False) for _ in range(2))
        y, moves = by_hand(x, mean, variance)
        optimizer = gs.DistributedOptimizer(SGD(0.1), weight=tf.shape(x)[0])
        train = [optimizer.minimize(tf.reduce_mean(y * tf.Variable(1.0))), *moves]
        with gs.Session() as sess:
            gs.initialize(sess)
            for rows in [3, 3] if gs.is_chief() else [0]:
                sess.run(train, {x: np.ones([rows, 5])})
            gs.join(sess)
            self.assertClose(sess.run(mean), [0.75] * 5)


class HandWrittenTest(support.TestCase):
    @multiprocess()
    def test_one_that_is_not_wrapped_is_refused(self):
        x, ids = models.inputs()
        train = HandWritten(lamb).minimize(models.perceptron(x, ids))
        with tf.control_dependencies(
            [tf.gradients(tf.Variable(1.0) ** 2, tf.global_variables())[-1]]
        ):
            weight = tf.trainable_variables()[0]
            clip = weight.assign(tf.clip_by_value(weight, -1, 1))
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(clip)
            with self.assertRaisesRegex(gs.SetupError, "never averaged over the workers"):
                sess.run(train, dict(zip((x, ids), models.batch(gs.rank()))))


class SameRowsTest(support.TestCase):
    def train(self, batch, take=lambda x: x):
        with tf.Graph().as_default(), tf.device(gs.replica_device_setter()):
            x = tf.placeholder(tf.float32, [None, 5])
            loss = tf.reduce_mean(tf.nn.dropout(take(x), rate=0.5) * tf.Variable(1.0))
            train = gs.DistributedOptimizer(SGD(0.1)).minimize(loss)
            with gs.Session() as sess:
                gs.initialize(sess)
                for step in range(5):
                    sess.run(train, {x: batch(step)})

    @multiprocess(2, 1, block_ps=False)
    def test_feeds_stop_a_job_with_a_ps(self):
        if gs.is_ps():
            with self.assertRaisesRegex(gs.PeerFailedError, "the same rows"):
                while not gs.workers_done():
                    time.sleep(0.05)
            return
        with self.assertRaisesRegex(gs.MismatchError, "every worker has read the same rows"):
            self.train(lambda step: models.batch(step)[0])

    @multiprocess()
    def test_a_dataset_stops_the_job(self):
        def take(_):
            batches = tf.data.Dataset.range(100).batch(4)
            return tf.cast(tf.data.make_one_shot_iterator(batches).get_next(), tf.float32)

        with self.assertRaisesRegex(gs.MismatchError, "every worker has read the same rows"):
            self.train(lambda _: np.zeros([1, 5]), take)

    @multiprocess()
    def test_what_only_looks_like_it_trains_on(self):
        self.train(lambda _: models.batch(0)[0])
        self.train(lambda step: models.batch(step)[0], support.mine)
        with mock.patch.dict(os.environ, GRAPHSYNC_CHECK_ROWS="0"):
            self.train(lambda step: models.batch(step)[0])
        self.assertEqual(gs.allreduce(1, "sum"), 2)


class AccumulationTest(support.TestCase):
    @parameterized.parameters("optimizer", "helper")
    @multiprocess()
    def test_the_stand_in_resumes_from_a_save_between_two_updates_and_loses_nothing(self, way):
        def minimize(loss, w, step):
            if way == "optimizer":
                optimizer = hvd.DistributedOptimizer(SGD(1.0), backward_passes_per_step=3)
                return optimizer.minimize(loss, step)
            kind = hvd.LocalGradientAggregationHelper
            reduce = lambda gradients, _: list(map(hvd.allreduce, gradients))  # noqa: E731
            helper = kind(3, reduce, True, False, gs.rank(), kind._OPTIMIZER_TYPE_LEGACY)
            pairs = list(zip(helper.compute_gradients(tf.gradients(loss, [w]), [w]), [w]))
            apply = lambda: SGD(1.0).apply_gradients(pairs, step)  # noqa: E731
            return helper.apply_gradients(apply, None, [], global_step=step)

        def train(until, restores=False):
            with tf.Graph().as_default(), tf.Session() as sess:
                w, step = tf.Variable(0.0), tf.train.get_or_create_global_step()
                slope, saver = tf.placeholder(tf.float32, []), tf.train.Saver()
                update = minimize(-w * slope, w, step)
                sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
                if restores:
                    saver.restore(sess, path)
                for number in range(sess.run(step), until):
                    sess.run(update, {slope: 2**number})
                saver.save(sess, path)
                return sess.run([w, step])

        path = self.create_tempdir().full_path + "/model"
        self.assertEqual(train(5), [7, 5])
        self.assertEqual(train(9, restores=True), [511, 9])

    @parameterized.parameters(False, True)
    @multiprocess()
    def test_horovods_aggregation_helpers(self, is_eager):
        def reduce(gradients, _):
            return list(map(hvd.allreduce, gradients))

        def build(helper):
            gradients = helper.compute_gradients([tf.constant(1.0 + gs.rank()), None], [w, w])
            apply = lambda: SGD(1.0).apply_gradients([(gradients[0], w)], step)  # noqa: E731
            return helper.apply_gradients(apply, None, [], global_step=step)

        with support.eager_mode() if is_eager else tf.Graph().as_default():
            w, step = tf.Variable(0.0, use_resource=True), tf.Variable(0, use_resource=True)
            if is_eager:
                helper = hvd.LocalGradientAggregationHelperEager(2, reduce, True, False)
                for _ in range(5):
                    build(helper)
                return self.assertEqual([w.numpy(), step.numpy()], [-6, 5])
            kind = hvd.LocalGradientAggregationHelper
            train = build(kind(2, reduce, True, False, gs.rank(), kind._OPTIMIZER_TYPE_LEGACY))
            with gs.Session() as sess:
                gs.initialize(sess)
                for _ in range(5):
                    sess.run(train)
                self.assertEqual(sess.run([w, step]), [-6, 5])


if __name__ == "__main__":
    testing.main()
