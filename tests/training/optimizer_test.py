"""reduce_gradients and DistributedOptimizer, against one process."""

import itertools
from unittest import mock

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.ops.lowering import lower
from graphsync.testing import multiprocess
from graphsync.training import buckets

SGD = tf.train.GradientDescentOptimizer
OPTIMIZERS = {
    "momentum": lambda: tf.train.MomentumOptimizer(0.1, 0.9),
    "adam": lambda: tf.train.AdamOptimizer(0.01, epsilon=1e-3),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
}


def after_one_step(weight, train, feeds=None):
    with gs.Session() as sess:
        gs.initialize(sess)
        sess.run(train, feeds)
        return sess.run(weight)


class EqualsOneProcessTest(support.TestCase):
    @parameterized.parameters(
        itertools.product(["perceptron", "embedding", "tied_embedding"], [False, True])
    )
    @multiprocess(3)
    def test_minimize(self, model, resource):
        for make in OPTIMIZERS.values():

            def build(x, ids, wrap, make=make):
                loss = getattr(models, model)(x, ids, use_resource=resource)
                return wrap(make()).minimize(loss, tf.train.get_or_create_global_step())

            models.assert_equals_one_process(build)

    @multiprocess()
    def test_many_buckets_on_one_thread(self):
        with mock.patch.object(buckets, "BUCKET_BYTES", 1000):
            models.assert_equals_one_process(
                lambda x, ids, wrap: wrap(SGD(0.1)).minimize(models.perceptron(x, ids)),
                config=support.threads(1),
            )

    @parameterized.parameters(
        {"compression": "fp16"}, {"compression": "bf16"}, {"sparse_as_dense": True}
    )
    @multiprocess()
    def test_options(self, **options):
        models.assert_equals_one_process(
            lambda x, ids, wrap: wrap(SGD(0.1), **options).minimize(models.embedding(x, ids)), 2e-3
        )

    @parameterized.parameters("together", "in turn", "cond")
    @multiprocess()
    def test_two_optimizers(self, how):
        def build(x, ids, wrap):
            step = tf.train.get_or_create_global_step()
            first = wrap(OPTIMIZERS["adam"]()).minimize(models.perceptron(x, ids), step)
            loss = models.embedding(x, ids)
            if how == "cond":
                with tf.control_dependencies([first]):
                    even = tf.equal(step.read_value() % 2, 0)
                return tf.cond(even, lambda: wrap(SGD(0.1)).minimize(loss), tf.no_op)
            both = [first, wrap(SGD(0.1)).minimize(loss)]
            return both if how == "together" else lambda number: both[number % 2]

        models.assert_equals_one_process(build, config=support.threads(1))

    @multiprocess(3)
    def test_uneven_ids_and_a_worker_with_none(self):
        shards = [[], [1, 1, 1, 1, 4], [4, 2]]
        table = tf.Variable(tf.zeros([100000, 2]))
        ids = tf.placeholder(tf.int32, [None])
        loss = tf.reduce_sum(tf.gather(table, ids))
        with mock.patch.object(lower, "differentiable", wraps=lower.differentiable) as sending:
            train = gs.DistributedOptimizer(SGD(1.0), "sum").minimize(loss)
        with gs.Session() as sess:
            gs.initialize(sess)
            _, (_, rows) = sess.run([train, sending.call_args[0][1]], {ids: shards[gs.rank()]})
            self.assertSame(sess.run(table)[:5, 0], [0, -4, -1, 0, -2])
        self.assertLen(rows, len(set(shards[gs.rank()])))

    @parameterized.parameters("inside", "outside")
    @multiprocess()
    def test_a_nan_on_one_worker_makes_all_skip_the_step(self, place):
        def build(x, ids, wrap):
            scale = tf.train.experimental.DynamicLossScale(1024, increment_period=100)
            scaled = tf.train.experimental.MixedPrecisionLossScaleOptimizer
            if place == "inside":
                return wrap(scaled(SGD(0.1), scale)).minimize(models.perceptron(x, ids))
            return scaled(wrap(SGD(0.1)), scale).minimize(models.perceptron(x, ids))

        def fed(step):
            x, ids = models.batch(step)
            x[1, 0] = np.nan if step == 1 else 0
            return x, ids

        alone, together = models.train_alone(build, fed=fed), models.train_together(build, fed=fed)
        self.assertEqual(together["current_loss_scale"], 512)
        self.assertClose(together["w1"], alone["w1"])


class CountsOnceTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.w = tf.Variable(1.0, name="w")
        self.loss = self.w * [10.0, -1.0][gs.rank()]

    def reductions(self):
        return sum(op.type == "While" for op in tf.get_default_graph().get_operations())

    @parameterized.parameters(("mean", -3.5), ("sum", -8))
    @multiprocess()
    def test_tf_gradients_are_reduced_once(self, op, result):
        train = gs.DistributedOptimizer(SGD(1.0), op).apply_gradients(
            zip(tf.gradients(self.loss, [self.w]), [self.w])
        )
        self.assertEqual(after_one_step(self.w, train), result)

    @parameterized.parameters("mean", "sum")
    @multiprocess()
    def test_clipping_sees_the_reduced_gradient(self, op):
        optimizer = gs.DistributedOptimizer(SGD(1.0), op)
        gradients, owners = zip(*optimizer.compute_gradients(self.loss))
        clipped, _ = tf.clip_by_global_norm(gradients, 1.0)
        self.assertClose(after_one_step(self.w, optimizer.apply_gradients(zip(clipped, owners))), 0)
        self.assertEqual(self.reductions(), 1)

    @multiprocess()
    def test_reduce_gradients_is_not_repeated(self):
        pairs = gs.reduce_gradients(SGD(1.0).compute_gradients(self.loss), "sum")
        train = gs.DistributedOptimizer(SGD(1.0), "sum").apply_gradients(pairs)
        self.assertEqual(after_one_step(self.w, train), -8)

    @parameterized.parameters(("mean", 0.5), ("sum", 0))
    @multiprocess()
    def test_placeholders_are_reduced(self, op, result):
        fed = tf.placeholder(tf.float32)
        train = gs.DistributedOptimizer(SGD(1.0), op).apply_gradients([(fed, self.w)])
        self.assertEqual(after_one_step(self.w, train, {fed: gs.rank()}), result)

    @multiprocess()
    def test_a_mixture_is_averaged_again(self):
        optimizer = gs.DistributedOptimizer(SGD(1.0))
        [(reduced, _)] = optimizer.compute_gradients(self.loss)
        (own,) = tf.gradients(self.loss, self.w)
        self.assertEqual(
            after_one_step(self.w, optimizer.apply_gradients([(reduced + own, self.w)])), -8
        )

    @multiprocess()
    def test_a_sum_that_might_be_a_second_one_raises(self):
        optimizer = gs.DistributedOptimizer(SGD(1.0), "sum")
        [(reduced, _)] = optimizer.compute_gradients(self.loss)
        (own,) = tf.gradients(self.loss, self.w)
        accumulator = tf.Variable(0.0, trainable=False)
        fed = tf.placeholder(tf.float32)
        for doubtful in [
            reduced + own,
            accumulator,
            accumulator.assign_add(reduced),
            fed,
            gs.allreduce(own),
        ]:
            with self.assertRaisesRegex(ValueError, "gradient of w .*reduced=True"):
                optimizer.apply_gradients([(doubtful, self.w)])
        for answer, result in [(True, -2), (False, -5)]:
            train = optimizer.apply_gradients([(fed, self.w)], reduced=answer)
            self.assertEqual(after_one_step(self.w, train, {fed: 3}), result)

    @multiprocess()
    def test_fetching_a_gradient_without_applying_it_raises(self):
        optimizer = gs.DistributedOptimizer(SGD(1.0))
        pairs = optimizer.compute_gradients(self.loss)
        train = optimizer.apply_gradients(pairs)
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(pairs[0][0])  # Harmless, as all do it.
            sess.run(pairs[0][0] if gs.is_chief() else train)
            with self.assertRaisesRegex(gs.MismatchError, "(?s)updates applied.*without applying"):
                sess.run(train)


class DisagreementTest(support.TestCase):
    @parameterized.parameters("extra", "none", "swapped", "shape")
    @multiprocess()
    def test_every_worker_names_the_variable(self, fault):
        odd = gs.rank() == 1
        plain = tf.Variable(tf.zeros([2, 3]), name="plain")
        culprit = tf.Variable(
            tf.zeros([3, 2] if odd and fault == "shape" else [2, 3]), name="culprit"
        )
        pairs = [(tf.ones_like(v), v) for v in (plain, culprit)]
        if odd:
            pairs = {"none": [pairs[0], (None, culprit)], "swapped": pairs[::-1]}.get(fault, pairs)
        elif fault == "extra":
            pairs.pop()
        with mock.patch.object(buckets, "BUCKET_BYTES", 1):
            train = gs.DistributedOptimizer(SGD(1.0)).apply_gradients(pairs)
        with gs.Session() as sess:
            sess.run(tf.global_variables_initializer())
            self.assertRaisesRegex(gs.MismatchError, "culprit", sess.run, train)
            self.assertFalse(sess.run(plain).any())


class WrapperTest(support.TestCase):
    @multiprocess()
    def test_it_looks_like_the_wrapped_optimizer(self):
        w = tf.Variable(1.0, name="w")
        optimizer = gs.DistributedOptimizer(tf.train.AdamOptimizer())
        train = optimizer.minimize(w * w)
        self.assertEqual(optimizer.get_name(), "Adam")
        self.assertEqual(optimizer.get_slot_names(), ["m", "v"])
        self.assertEqual(optimizer.get_slot(w, "m").op.name, "w/Adam")
        self.assertLen(optimizer.variables(), 4)
        self.assertEqual(tf.get_collection(tf.GraphKeys.TRAIN_OP), [train])

    @multiprocess()
    def test_compression_rounds_what_is_sent(self):
        sent = tf.constant(1 + 2.0**-12)
        results = [
            gs.reduce_gradients([sent], compression=kind)[0] for kind in (None, "fp16", "bf16")
        ]
        with gs.Session() as sess:
            self.assertEqual(sess.run(results), [1 + 2.0**-12, 1, 1])

    @multiprocess()
    def test_arrays_and_eager_tensors(self):
        mean, nothing = gs.reduce_gradients([np.full(3, gs.rank(), np.float32), None])
        self.assertSame(mean, [0.5] * 3)
        self.assertIsNone(nothing)
        with support.eager_mode():
            w = tf.Variable(1.0, use_resource=True)
            gs.DistributedOptimizer(SGD(1.0), "sum").minimize(
                lambda: w * (gs.rank() + 1), var_list=[w]
            )
            self.assertEqual(w.numpy(), -2)

    def test_it_refuses_what_it_cannot_wrap(self):
        with self.assertRaisesRegex(TypeError, "replaces SyncReplicasOptimizer"):
            gs.DistributedOptimizer(tf.train.SyncReplicasOptimizer(SGD(1.0), 2))
        self.assertRaisesRegex(TypeError, "instance", gs.DistributedOptimizer, SGD)
        self.assertRaisesRegex(
            ValueError, "'mean', 'sum'", gs.DistributedOptimizer, SGD(1.0), "max"
        )


if __name__ == "__main__":
    testing.main()
