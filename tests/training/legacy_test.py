"""Styles of legacy code, each against one process, on every stack that has it."""

import os
import unittest
from unittest import mock

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync import testing
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer
ON_1_15 = tf.__version__.startswith("1.")
HAS_LAYERS = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16) or os.getenv(
    "TF_USE_LEGACY_KERAS"
)


def seeded(seed):
    return tf.random_uniform_initializer(-0.5, 0.5, seed=seed)


def cross_entropy(logits, ids):
    return tf.losses.sparse_softmax_cross_entropy(ids, logits)


def repeated_batch(step):
    """Both workers' shares are alike, so their batch statistics are those of the whole."""
    return [np.repeat(part[:6], 2, axis=0) for part in models.batch(step)]


class BertStyleAdam(tf.train.Optimizer):
    """Overrides apply_gradients alone, makes its slots by name, and ignores the global step."""

    def __init__(self):
        super().__init__(False, "BertStyleAdam")

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        updates = []
        for gradient, variable in grads_and_vars:
            first, second = (
                tf.get_variable(
                    variable.op.name + suffix,
                    variable.shape,
                    initializer=tf.zeros_initializer(),
                    trainable=False,
                )
                for suffix in ("/adam_m", "/adam_v")
            )
            mean, square = (
                0.9 * first + 0.1 * tf.multiply(1.0, gradient),
                0.99 * second + 0.01 * tf.square(gradient),
            )
            step = mean / (tf.sqrt(square) + 1e-3) + 0.01 * variable
            updates += [
                variable.assign(variable - 0.01 * step),
                first.assign(mean),
                second.assign(square),
            ]
        return tf.group(*updates, name=name)


@support.everywhere(workers=2)
class StylesTest(support.TestCase):
    @unittest.skipUnless(HAS_LAYERS, "needs tf-keras")
    def test_layers_with_batch_norm_and_update_ops(self):
        def build(x, ids, wrap):
            hidden = tf.layers.dense(x, 8, use_bias=False, kernel_initializer=seeded(1))
            hidden = tf.nn.relu(tf.layers.batch_normalization(hidden, training=True, momentum=0.5))
            loss = cross_entropy(tf.layers.dense(hidden, 7, kernel_initializer=seeded(2)), ids)
            with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                return wrap(tf.train.MomentumOptimizer(0.1, 0.9)).minimize(loss)

        with mock.patch.dict(os.environ, GRAPHSYNC_CHECK_ROWS="0"):
            models.assert_equals_one_process(build, fed=repeated_batch)

    @unittest.skipUnless(ON_1_15, "needs tf.contrib")
    def test_slim(self):
        from tensorflow.contrib import slim

        def build(x, ids, wrap):
            logits = slim.fully_connected(
                x,
                7,
                None,
                weights_initializer=seeded(1),
                weights_regularizer=slim.l2_regularizer(0.1),
            )
            cross_entropy(logits, ids)
            return slim.learning.create_train_op(
                tf.losses.get_total_loss(), wrap(SGD(0.5)), clip_gradient_norm=0.2
            )

        models.assert_equals_one_process(build)

    @unittest.skipUnless(HAS_LAYERS, "needs tf-keras")
    def test_dynamic_rnn_with_global_norm_clipping(self):
        def build(x, ids, wrap):
            cell = tf.nn.rnn_cell.LSTMCell(7, initializer=seeded(1))
            outputs, _ = tf.nn.dynamic_rnn(cell, x[:, :, None], dtype=tf.float32)
            optimizer = wrap(SGD(1.0))
            gradients, variables = zip(
                *optimizer.compute_gradients(cross_entropy(outputs[:, -1], ids))
            )
            return optimizer.apply_gradients(
                zip(tf.clip_by_global_norm(gradients, 0.05)[0], variables)
            )

        models.assert_equals_one_process(build)

    def test_word2vec_with_nce(self):
        def build(x, ids, wrap):
            words = tf.nn.embedding_lookup(models.weights("embeddings", [7, 5]), ids)
            targets = tf.cast((ids[:, None] + 1) % 7, tf.int64)
            noise = (
                tf.constant([0, 3, 5], tf.int64),
                tf.ones_like(targets, tf.float32) / 2,
                tf.fill([3], 0.5),
            )
            losses = tf.nn.nce_loss(
                models.weights("nce_w", [7, 5]),
                models.weights("nce_b", [7]),
                targets,
                words,
                3,
                7,
                sampled_values=noise,
            )
            return wrap(SGD(0.5)).minimize(tf.reduce_mean(losses))

        models.assert_equals_one_process(build)

    def test_gan(self):
        def build(x, ids, wrap):
            generator, critic = (
                models.weights("generator", [7, 5]),
                models.weights("critic", [5, 1]),
            )
            real, fake = tf.matmul(x, critic), tf.matmul(tf.gather(generator, ids), critic)
            steps = [
                wrap(tf.train.AdamOptimizer(0.01, epsilon=1e-3)).minimize(
                    tf.reduce_mean(loss), var_list=[variable]
                )
                for loss, variable in [
                    (tf.nn.softplus(-real) + tf.nn.softplus(fake), critic),
                    (tf.nn.softplus(-fake), generator),
                ]
            ]
            return lambda number: steps[number % 3 == 2]

        models.assert_equals_one_process(build, steps=6)

    def test_bert_style_optimizer(self):
        def build(x, ids, wrap):
            step, loss = tf.train.get_or_create_global_step(), models.embedding(x, ids)
            pairs = zip(
                tf.tuple(tf.gradients(loss, tf.trainable_variables())), tf.trainable_variables()
            )
            return tf.group(
                wrap(BertStyleAdam()).apply_gradients(pairs, global_step=step),
                step.assign(step + 1),
            )

        models.assert_equals_one_process(build)

    def test_loss_scaling_by_hand(self):
        def build(x, ids, wrap):
            optimizer, scale = wrap(SGD(0.1)), tf.Variable(128.0, trainable=False, name="scale")
            pairs = optimizer.compute_gradients(models.tied_embedding(x, ids) * scale)
            pairs = [
                (tf.convert_to_tensor(gradient) / scale, variable) for gradient, variable in pairs
            ]
            finite = tf.reduce_all([tf.reduce_all(tf.is_finite(gradient)) for gradient, _ in pairs])
            return tf.cond(
                finite, lambda: optimizer.apply_gradients(pairs), lambda: scale.assign(scale / 2).op
            )

        models.assert_equals_one_process(build)

    def test_moving_averages(self):
        def build(x, ids, wrap):
            with tf.control_dependencies(
                [wrap(SGD(0.5)).minimize(models.embedding(x, ids, use_resource=True))]
            ):
                return tf.train.ExponentialMovingAverage(0.5).apply(tf.trainable_variables())

        models.assert_equals_one_process(build)

    def test_queue_runners(self):
        values = np.arange(1, 14, dtype=np.float32)  # Worker 0 gets one more than worker 1.
        (value,) = tf.train.slice_input_producer(
            [support.mine(values)], num_epochs=1, shuffle=False
        )
        w = tf.Variable(0.0)
        train = gs.DistributedOptimizer(SGD(1.0), "sum").minimize(w * tf.train.batch([value], 1)[0])
        with gs.Session() as sess:
            gs.initialize(sess)
            coordinator = tf.train.Coordinator()
            runners = tf.train.start_queue_runners(sess, coordinator)
            with self.assertRaises(tf.errors.OutOfRangeError):
                while True:
                    sess.run(train)
            coordinator.request_stop()
            coordinator.join(runners)
            self.assertEqual(sess.run(w), -values[:12].sum())

    def test_estimator(self):
        if not hasattr(tf, "estimator"):
            self.skipTest("this TensorFlow has no Estimator")

        def train(name, wrap, share, hooks):
            def model_fn(features, labels, mode):
                loss = models.perceptron(features, labels)
                return tf.estimator.EstimatorSpec(
                    mode,
                    loss=loss,
                    train_op=wrap(SGD(0.1)).minimize(loss, tf.train.get_global_step()),
                )

            def input_fn():
                x, ids = map(share, models.batch(0))
                return tf.constant(x), tf.constant(ids)

            estimator = tf.estimator.Estimator(model_fn, self.create_tempdir(name).full_path)
            for _ in range(2):
                estimator.train(input_fn, hooks, steps=2)
                if gs.is_chief():
                    estimator.evaluate(input_fn, steps=1)  # This builds the optimizer once more.
            return estimator.get_variable_value("w1")

        alone = train("alone", lambda optimizer: optimizer, lambda rows: rows, [])
        self.assertClose(
            train("together", gs.DistributedOptimizer, support.mine, [gs.InitBarrierHook()]), alone
        )

    def test_flat_numpy_gradients(self):
        alone = models.train_alone(lambda x, ids, wrap: SGD(0.1).minimize(models.embedding(x, ids)))
        x, ids = models.inputs()
        loss, variables = models.embedding(x, ids), tf.trainable_variables()
        flat = tf.concat(
            [tf.reshape(gradient, [-1]) for gradient in tf.gradients(loss, variables)], 0
        )
        fed = tf.placeholder(tf.float32, [40])
        update = [
            v.assign_sub(tf.reshape(part, v.shape))
            for v, part in zip(variables, tf.split(fed, [35, 5]))
        ]
        with tf.Session() as sess:
            gs.initialize(sess)
            for step in range(4):
                gradient = sess.run(
                    flat, dict(zip([x, ids], map(support.mine, models.batch(step))))
                )
                sess.run(update, {fed: 0.1 * gs.allreduce(gradient)})
            self.assertClose(sess.run(variables[0]), alone["table"])


class A3cTest(support.TestCase):
    @multiprocess(2, 1)
    def test_global_and_local_networks(self):
        """The workers take turns, so that one process can do the same."""
        alone = models.train_alone(
            lambda x, ids, wrap: tf.train.RMSPropOptimizer(0.1).minimize(
                models.tied_embedding(x, ids)
            )
        )
        x, ids = models.inputs()
        with tf.device(gs.replica_device_setter()):
            shared = models.weights("table", [7, 5])
            with tf.device(gs.worker_device()), tf.variable_scope("local"):
                loss = models.tied_embedding(x, ids)
            (local,) = tf.trainable_variables("local")
            pull = local.assign(shared)
            push = tf.train.RMSPropOptimizer(0.1).apply_gradients(
                zip(tf.gradients(loss, [local]), [shared])
            )
        with gs.MonitoredTrainingSession() as sess:
            for step in range(4):
                if step % 2 == gs.rank():
                    sess.run(pull)
                    sess.run(push, dict(zip([x, ids], models.batch(step))))
                gs.barrier()
            self.assertClose(sess.run(shared), alone["table"])


if __name__ == "__main__":
    testing.main()
