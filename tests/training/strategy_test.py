"""The reducer under MirroredStrategy, on two virtual CPUs in each of two workers."""

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer


def mirrored(replicas=2):
    devices = [f"/device:CPU:{number}" for number in range(replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def replica():
    """The number of this replica among all of all workers."""
    context = tf.distribute.get_replica_context()
    return gs.rank() * context.num_replicas_in_sync + context.replica_id_in_sync_group


def one_to_four():
    return tf.cast(replica() + 1, tf.float32)


def session():
    return gs.Session(tf.ConfigProto(device_count={"CPU": 2}))


class StrategyTest(support.TestCase):
    @parameterized.product(
        way=["minimize", "apply", "reduce, apply", "across", "across, apply"],
        op_and_result=[("sum", -9), ("mean", -1.5)],
    )
    @multiprocess()
    def test_gradients_one_to_four(self, way, op_and_result):
        op, result = op_and_result
        strategy = mirrored()
        each = strategy.extended.call_for_each_replica
        with strategy.scope():
            w = tf.Variable(1.0 + gs.rank())
            optimizer = gs.DistributedOptimizer(SGD(1.0), op)
            if way == "minimize":
                train = each(lambda: optimizer.minimize(w * one_to_four()))
            elif way == "apply":
                train = each(lambda: optimizer.apply_gradients([(one_to_four(), w)]))
            elif way == "reduce, apply":
                train = each(
                    lambda: optimizer.apply_gradients(gs.reduce_gradients([(one_to_four(), w)], op))
                )
            elif way == "across":
                train = optimizer.apply_gradients(gs.reduce_gradients([(each(one_to_four), w)], op))
            else:
                train = optimizer.apply_gradients([(each(one_to_four), w)])
        with session() as sess:
            gs.initialize(sess)
            sess.run(strategy.experimental_local_results(train))
            self.assertEqual(sess.run(strategy.experimental_local_results(w)), (result, result))

    @parameterized.parameters((1, 3, 2), (2, 10, 4))
    @multiprocess()
    def test_each_replica_gets_the_total(self, replicas, total, count):
        strategy, common = mirrored(replicas), tf.constant(1.0)
        with strategy.scope():
            results = strategy.extended.call_for_each_replica(
                lambda: tf.stack(gs.reduce_gradients([one_to_four(), None, common], "sum")[::2])
            )
        with session() as sess:
            self.assertSame(
                sess.run(strategy.experimental_local_results(results)), [[total, count]] * replicas
            )

    @multiprocess()
    def test_a_plain_optimizer_that_would_sum_again_is_refused(self):
        strategy = mirrored()
        with strategy.scope():
            w = tf.Variable(1.0)
            strategy.extended.call_for_each_replica(
                lambda: SGD(1.0).apply_gradients(gs.reduce_gradients([(one_to_four(), w)]))
            )
        with session() as sess:
            self.assertRaisesRegex(gs.SetupError, "would sum it over them again", sess.run, w)

    @multiprocess()
    def test_a_merge_call_with_no_strategy(self):
        (total,) = tf.distribute.get_replica_context().merge_call(
            lambda _: gs.reduce_gradients([tf.constant(gs.rank() + 1.0)], "sum")
        )
        with session() as sess:
            self.assertEqual(sess.run(total), 3)

    @parameterized.parameters("perceptron", "embedding")
    @multiprocess()
    def test_adam_equals_one_process(self, model):
        def step(x, ids, wrap):
            loss = getattr(models, model)(x, ids, use_resource=True)
            optimizer = wrap(tf.train.AdamOptimizer(0.01, epsilon=1e-3))
            return optimizer.minimize(loss, tf.train.get_or_create_global_step())

        alone = models.train_alone(step)
        strategy = mirrored()
        x, ids = models.inputs()
        with strategy.scope():
            train = strategy.extended.call_for_each_replica(
                lambda: step(x[replica() :: 4], ids[replica() :: 4], gs.DistributedOptimizer)
            )
        with session() as sess:
            gs.initialize(sess)
            for number in range(4):
                sess.run(
                    strategy.experimental_local_results(train),
                    dict(zip([x, ids], models.batch(number))),
                )
            gs.assert_in_sync(sess)
            for variable in tf.global_variables():
                for copy in sess.run(strategy.experimental_local_results(variable)):
                    np.testing.assert_allclose(copy, alone[variable.name[:-2]], 2e-5, 2e-5)


if __name__ == "__main__":
    testing.main()
