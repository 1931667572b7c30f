"""A synchronous step keeps dense variables on the workers, and the ps stays the truth."""

import gc
from unittest import mock

import models
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized
from training.sharding_test import OPTIMIZERS

import graphsync as gs
from graphsync import compat, testing
from graphsync.ps.copies import Copies
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer


def counting_loads():
    """For each step: how many in a row have had to read the copies, or None if it has used none."""
    counts, original = [], Copies.make_current

    def make_current(self):
        is_used = original(self)
        counts.append(self._misses if is_used else None)
        return is_used

    return counts, mock.patch.object(Copies, "make_current", make_current)


class CopiesTest(support.TestCase):
    @parameterized.parameters(
        ("adam", False, 1), ("adam", True, 1), ("lamb", False, 1), ("momentum", True, 2)
    )
    @multiprocess(2, 1)
    def test_each_worker_repeats_the_update_exactly(self, name, is_resource, passes):
        def build(x, ids, wrap):
            with tf.variable_scope("", use_resource=is_resource):
                loss = models.perceptron(x, ids) + models.embedding(x, ids)
                step = tf.train.get_or_create_global_step()
                is_ours = wrap is gs.DistributedOptimizer
                optimizer = wrap(OPTIMIZERS[name](), accumulate=passes if is_ours else 1)
                average = tf.Variable(0.0, trainable=False)
                with tf.control_dependencies([average.assign_add(1.0)] if passes == 1 else []):
                    update = optimizer.minimize(loss, step)
                with tf.control_dependencies([update]):
                    if passes > 1:
                        return tf.no_op()
                    return tf.train.ExponentialMovingAverage(0.5).apply(tf.trainable_variables())

        misses, counting = counting_loads()
        with counting:
            found = models.train_together(build, 4 * passes, lambda s: models.batch(s // passes))
        self.assertEqual(misses, [0] * 4 * passes)
        for key, value in models.train_alone(build).items():
            self.assertClose(found[key], value, 1e-4)

    @parameterized.parameters(False, True)
    @multiprocess(2, 1, block_ps=False)
    def test_the_ps_has_each_step_and_its_writes_reach_every_worker(self, is_resource):
        with tf.device(gs.replica_device_setter()):
            w = tf.Variable(tf.ones([100]), name="w", use_resource=is_resource)
            turn, grow = gs.shared_variable("turn", 0), w.assign(64 * w).op
            seen, count = w * 1, turn.assign_add(1)
            if not gs.is_ps():
                optimizer = gs.DistributedOptimizer(tf.train.MomentumOptimizer(0.5, 0.0))
                train = optimizer.minimize(tf.nn.l2_loss(seen))
        with gs.Session() as sess:

            def wait_for(wanted):
                while sess.run(turn) < wanted:
                    pass

            if gs.is_ps():
                wait_for(2)
                self.assertSame(sess.run(w), [1 / 8] * 100)
                sess.run(grow)
                sess.run(count)
                return
            gs.initialize(sess)
            misses, counting = counting_loads()
            with counting:
                found = [sess.run([seen, train])[0][0] for _ in range(3)]
                sess.run(count)
                wait_for(3)
                found += [sess.run([seen, train])[0][0] for _ in range(2)]
            self.assertEqual((found, misses), ([1, 0.5, 0.25, 8, 4], [0, 0, 0, 1, 0]))

    @multiprocess(2, 1)
    def test_an_update_that_cannot_be_repeated_is_still_right(self):
        with tf.device(gs.replica_device_setter()):
            w = tf.Variable(tf.ones([100]))
            seen = w * 1
            ((gradient, _),) = gs.reduce_gradients(SGD(1.0).compute_gradients(tf.nn.l2_loss(seen)))
            train = w.assign_sub(gradient * tf.random_uniform([]))
        misses, counting = counting_loads()
        with gs.Session() as sess, counting:
            gs.initialize(sess)
            for _ in range(8):
                before = sess.run(w)
                gs.barrier()
                self.assertSame(sess.run([seen, train.op])[0], before)
        self.assertEqual(misses, [0] * 8 if gs.is_chief() else [0, 1, 2, 3, 4, None, None, None])

    @multiprocess(2, 1)
    def test_a_rate_that_only_the_chief_feeds(self):
        with tf.device(gs.replica_device_setter()):
            w, rate = tf.Variable(tf.ones([100])), tf.placeholder(tf.float32, [])
            train = gs.DistributedOptimizer(SGD(rate)).minimize(tf.nn.l2_loss(w * 1))
        with gs.Session() as sess:
            gs.initialize(sess)
            for _ in range(2):
                sess.run(train, {rate: 0.5} if gs.is_chief() else {})
            self.assertSame(sess.run(w), [0.25] * 100)

    @support.slow
    @multiprocess(3, 1, mpi=True)
    def test_a_step_sends_one_dense_gradient_and_the_distinct_rows(self):
        with tf.device(gs.replica_device_setter()):
            dense, table = tf.Variable(tf.ones([1000, 250])), tf.Variable(tf.ones([5000, 250]))
            rows = tf.nn.embedding_lookup(table, tf.reshape(tf.range(1000) % 4, [20, 50]))
            loss = tf.nn.l2_loss(tf.matmul(tf.reduce_mean(rows, 1), dense, False, True)) / 1e9
            train = gs.DistributedOptimizer(SGD(1.0)).minimize(loss)
        with gs.Session() as sess:
            gs.initialize(sess)
            counts = []
            for _ in range(6):
                before = support.tcp_bytes()
                sess.run(train)
                counts.append(support.tcp_bytes() - before)
        # Either tensor has 1 MB. What a task sends counts three times, as it passes its guard.
        self.assertLess(max(counts[1:]), 3.1e6 if gs.is_chief() else 5e4)


@support.everywhere(workers=2, ps=1)
class StateTest(support.TestCase):
    def test_a_read_after_the_train_op_is_fresh(self):
        with tf.device(gs.replica_device_setter()):
            w = tf.Variable(0.0)
            with tf.control_dependencies([gs.DistributedOptimizer(SGD(1.0)).minimize(-w)]):
                after = w + 0
        with gs.Session() as sess:
            gs.initialize(sess)
            self.assertEqual([sess.run(after) for _ in range(20)], list(range(1, 21)))

    def test_a_write_inside_a_v2_cond_happens_once(self):
        if (2, 4) <= compat.VERSION <= (2, 12):
            self.skipTest("this TensorFlow cannot place a v2 cond there")
        tf.enable_control_flow_v2()
        self.addCleanup(tf.disable_control_flow_v2)
        with tf.device(gs.replica_device_setter()):
            w, count, seen = (tf.Variable(0.0, n == 0, use_resource=True) for n in range(3))
            flag, rows = tf.placeholder(tf.bool, []), tf.placeholder(tf.float32, [])

            def write():
                inner = tf.cond(flag, lambda: count.assign_add(1.0) + 0, lambda: 0.0)
                return inner + seen.assign_add(rows)

            writes = tf.cond(flag, write, lambda: 0.0)
            train = gs.DistributedOptimizer(SGD(1.0)).minimize(-w)
        with gs.Session() as sess:
            gs.initialize(sess)
            for step in range(5):
                sess.run([train, writes], {flag: step != 2, rows: 8})
            self.assertEqual(sess.run([w, count, seen]), [5, 4, 64])

    def test_the_variables_of_a_graph_that_all_have_dropped_are_freed(self):
        def train(is_resource):
            with tf.Graph().as_default() as graph, tf.device(gs.replica_device_setter()):
                w = tf.Variable(tf.ones([100]), name="dropped", use_resource=is_resource)
                step = gs.DistributedOptimizer(SGD(1.0)).minimize(tf.reduce_sum(w * 1))
                with gs.Session() as sess:
                    gs.initialize(sess)
                    sess.run(step)
            return graph, w.op.get_attr("container")

        def elements_in(container, is_resource):
            with tf.Graph().as_default(), tf.device(gs.replica_device_setter()):
                with tf.container(container.decode()):
                    w = tf.Variable(tf.ones([100]), name="dropped", use_resource=is_resource)
                with gs.Session() as sess:
                    return sess.run(w).size if sess.run(tf.is_variable_initialized(w)) else 0

        train(False)
        for is_resource in (False, True):
            kept, container = train(is_resource)
            kept = None if gs.is_chief() else kept
            train(is_resource)
            self.assertEqual(elements_in(container, is_resource), 100)
            del kept
            gc.collect()
            train(is_resource)
            self.assertEqual(elements_in(container, is_resource), 0)


if __name__ == "__main__":
    testing.main()
