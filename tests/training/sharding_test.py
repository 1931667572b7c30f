"""shard=True, against one process."""

import functools
import os
from unittest import mock

import in_threads
import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.ops.lowering.graph_state import state_of
from graphsync.testing import multiprocess
from graphsync.training import buckets, slots

Adam = tf.train.AdamOptimizer


class HandWritten(tf.train.Optimizer):
    """In the manner of BERT's: it makes its slots by name, and looks at the weights' names."""

    def __init__(self, rule):
        super().__init__(False, "HandWritten")
        self._rule = rule

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        writes = []
        for gradient, weight in grads_and_vars:
            if gradient is not None:

                def slot(kind, shape=weight.shape, weight=weight):
                    zeros = tf.zeros_initializer()
                    return tf.get_variable(
                        f"{weight.op.name}/{kind}", shape, None, zeros, None, False
                    )

                decay = 0.01 * weight * ("b" not in weight.name)
                change, more = self._rule(tf.convert_to_tensor(gradient) + decay, weight, slot)
                writes += [weight.assign(weight - 0.05 * change), *more]
        return tf.group(writes)


def lamb(gradient, weight, slot):
    mean = slot("m")
    new = 0.9 * mean + gradient
    return new * (tf.norm(weight) / (tf.norm(new) + 1e-3)), [mean.assign(new)]


def adafactor(gradient, weight, slot):
    if weight.shape.ndims < 2:
        return gradient, []
    rows, mean = slot("rows", weight.shape[:1]), slot("m")
    squares = 0.5 * rows + tf.reduce_mean(tf.square(gradient), 1)
    new = 0.5 * mean + gradient * tf.rsqrt(squares + 1e-3)[:, None]
    return new, [rows.assign(squares), mean.assign(new)]


def max_norm(gradient, weight, slot):
    """It reduces with Max and All, and a scalar's gradient meets a larger tensor."""
    mean = slot("m")
    new = 0.9 * mean + gradient
    is_finite = tf.cast(tf.reduce_all(tf.is_finite(new)), tf.float32)
    largest = tf.reduce_max(tf.abs(new)) + tf.reduce_min(tf.square(new))
    if weight.shape.ndims == 0:
        largest += tf.reduce_sum(tf.square(new * tf.range(5.0)))
    return is_finite * new / (largest + 0.1), [mean.assign(new)]


OPTIMIZERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "adam": lambda: Adam(0.01, epsilon=1e-3),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
    "rmsprop": lambda: tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True),
    "ftrl": lambda: tf.train.FtrlOptimizer(0.1),
    "lamb": lambda: HandWritten(lamb),
    "adafactor": lambda: HandWritten(adafactor),
    "max_norm": lambda: HandWritten(max_norm),
}
MORE_OPTIMIZERS = [
    lambda: tf.train.AdadeltaOptimizer(1.0),
    lambda: tf.train.AdagradDAOptimizer(0.1, tf.train.get_or_create_global_step()),
    lambda: tf.train.ProximalAdagradOptimizer(0.1, l1_regularization_strength=0.1),
    lambda: tf.train.ProximalGradientDescentOptimizer(0.1, 0.1),
    lambda: tf.train.RMSPropOptimizer(0.01),
]


def small_model(x, ids):
    """It has a scalar, a sparse table, a constraint, and fewer elements than workers."""
    rows = tf.gather(models.weights("table", [7, 5]), ids)
    first = models.weights("w1", [5, 7], constraint=lambda w: tf.clip_by_value(w, -0.4, 0.4))
    hidden = tf.tanh(tf.matmul(x + rows, first))
    outputs = tf.matmul(hidden, models.weights("w2", [7, 2])) + models.weights("b", [2])
    return tf.reduce_mean(tf.square(outputs * tf.get_variable("scale", initializer=0.7) - 1))


def train_op(optimizer, loss, clips=False):
    gradients, weights = zip(*optimizer.compute_gradients(loss))
    if clips:  # The norm of IndexedSlices would depend on whether repeated rows have been summed.
        norm = tf.global_norm([tf.convert_to_tensor(g) for g in gradients if g is not None])
        gradients, _ = tf.clip_by_global_norm(gradients, 0.5, norm)
    return optimizer.apply_gradients(zip(gradients, weights), tf.train.get_or_create_global_step())


def all_values(sess):
    return sess.run({v.op.name: v for v in tf.global_variables()})


class InThreadsTest(support.TestCase):
    def assertSameValues(self, found, wanted):
        self.assertNotIsInstance(found, Exception)
        self.assertCountEqual(found, wanted)
        for name, value in wanted.items():
            np.testing.assert_allclose(found[name], value, 1e-4, 1e-5, err_msg=name)

    def compare(self, name, is_resource, clips=False, passes=1, **options):
        def build(x, ids, wrap):
            with tf.variable_scope("", use_resource=is_resource):
                return train_op(wrap(OPTIMIZERS[name]()), small_model(x, ids), clips)

        def work(group):
            placeholders = models.inputs()
            given = dict(options, shard=True, group=group, accumulate=passes)
            train = build(*placeholders, lambda inner: gs.DistributedOptimizer(inner, **given))
            with in_threads.session() as sess:
                for step in range(4 * passes):
                    first = group.rank() + 3 * (step % passes)
                    parts = [each[first :: 3 * passes] for each in models.batch(step // passes)]
                    sess.run(train, dict(zip(placeholders, parts)))
                gs.gather_slots(sess)
                return all_values(sess)

        wanted = models.train_alone(build)
        for found in in_threads.run(3, work):
            self.assertSameValues(found, wanted)

    @parameterized.parameters((name, n % 2 == 0) for n, name in enumerate(OPTIMIZERS))
    def test_optimizers(self, name, is_resource):
        self.compare(name, is_resource)

    @support.slow
    @parameterized.parameters((name, n % 2 == 1) for n, name in enumerate(OPTIMIZERS))
    def test_with_clipping_and_the_other_kind_of_variable(self, name, is_resource):
        self.compare(name, is_resource, clips=True)

    @parameterized.parameters(("adam", False), ("lamb", True))
    def test_with_accumulation(self, name, is_resource):
        self.compare(name, is_resource, clips=True, passes=2)

    @parameterized.parameters(range(40 if os.environ.get("GRAPHSYNC_SLOW_TESTS") else 13))
    def test_any_shapes_equal_shard_false_across_a_save_and_a_restart(self, seed):
        numbers, path = np.random.RandomState(seed), self.create_tempdir().full_path + "/model"
        makers = [*OPTIMIZERS.values(), *MORE_OPTIMIZERS]
        shapes = [[1], [], [2], [1, 1], [3], [1, 2], [4], [2, 3], [7], [5, 1], [0], [2, 1, 2]]
        chosen = [shapes[i] for i in [seed % 4, *numbers.choice(len(shapes), 3)]]
        is_resource, sizes = numbers.rand() < 0.5, numbers.randint(2, 5, 2).tolist()

        def work(shard, restores, group):
            with tf.variable_scope("", use_resource=is_resource):
                held = [
                    tf.get_variable(f"w{place}", shape, initializer=tf.ones_initializer())
                    for place, shape in enumerate(chosen)
                ]
                slopes = [np.random.RandomState(group.rank()).normal(size=s) for s in chosen]
                loss = tf.add_n([tf.reduce_sum(tf.sin(w * s)) for w, s in zip(held, slopes)])
                inner = makers[seed % len(makers)]()
                train = gs.DistributedOptimizer(inner, shard=shard, group=group).minimize(loss)
            saver = tf.train.Saver()
            with in_threads.session() as sess:
                if restores:
                    saver.restore(sess, path)
                for _ in range(2):
                    sess.run(train)
                gs.gather_slots(sess)
                if group.rank() == 0 and not restores:
                    saver.save(sess, path, write_meta_graph=False)
                return all_values(sess)

        def train(shard):
            in_threads.run(sizes[0], functools.partial(work, shard, False))
            return in_threads.run(sizes[1], functools.partial(work, shard, True))

        wanted = train(shard=False)[0]
        for found in train(shard=True):
            self.assertSameValues(found, wanted)

    def test_with_weights_and_dense_tables(self):
        self.compare("adagrad", True, clips=True, weight=2.0, sparse_as_dense=True)

    @parameterized.parameters(False, True)
    def test_a_worker_holds_its_share_and_runs_no_allreduce(self, is_resource):
        def work(group):
            weights = [tf.Variable(tf.ones(s), use_resource=is_resource) for s in ([40, 30], [30])]
            optimizer = gs.DistributedOptimizer(Adam(), shard=True, group=group)
            train = train_op(optimizer, sum(map(tf.nn.l2_loss, weights)), clips=True)
            with in_threads.session() as sess:
                sess.run(train)
                observer = state_of().observers.pop(slots.ShardedSlots)
                held = sess.run([[slot.whole, slot.share] for slot in observer.slots.values()])
            posts = [op.collective.operation for op in state_of().ops if op.record.posts]
            return sum(value.size for pair in held for value in pair), posts

        for held, posts in in_threads.run(3, work):
            self.assertEqual(held, 2 * 1230 // 3)
            # The all-reduce is that of the norm.
            self.assertEqual(posts, ["reducescatter mean", "allreduce sum", "allgather"])

    def scenario(self, act):
        def work(group):
            w = tf.Variable([1.0, 2.0, 3.0], name="w")
            optimizer = gs.DistributedOptimizer(Adam(), shard=True, group=group)
            train = optimizer.minimize(w * w)
            with in_threads.session() as sess:
                sess.run(train)
                act(group.rank(), sess, w, train, optimizer.get_slot(w, "m"))
                try:
                    for _ in range(2):
                        sess.run(train)
                except tf.errors.OpError as error:
                    return error.message
                return "trained"

        return list(map(str, in_threads.run(2, work)))

    def test_a_run_that_would_miss_shares_is_refused(self):
        path = os.path.join(self.create_tempdir().full_path, "model")
        for act in [
            lambda rank, sess, w, train, m: tf.train.Saver(tf.global_variables()).save(sess, path),
            lambda rank, sess, w, train, m: sess.run(m),
            lambda rank, sess, w, train, m: (gs.gather_slots(sess), sess.run([train, m])),
        ]:
            for outcome in self.scenario(act):
                self.assertRegex(outcome, "w/Adam is sharded.*gather_slots")
        self.assertEmpty(os.listdir(os.path.dirname(path)))

    def test_weights_that_one_worker_changes_do_not_mix_with_the_others(self):
        def swap_and_back(rank, sess, w, *_):
            for value in [[0, 0, 0], sess.run(w)] * rank:
                sess.run(w.assign(value))

        self.assertEqual(self.scenario(swap_and_back), ["trained"] * 2)
        for outcome in self.scenario(lambda rank, sess, w, *_: sess.run([w.initializer] * rank)):
            self.assertRegex(outcome, "different weights: w differs")
        for outcome in self.scenario(lambda rank, sess, w, *_: sess.run([w.assign(w / 2)] * rank)):
            self.assertRegex(outcome, "(?s)updates applied.*sharded weights")

    def test_what_cannot_be_sharded_is_refused(self):
        def work(group):
            scaled = tf.train.experimental.MixedPrecisionLossScaleOptimizer(Adam(), "dynamic")
            optimizer = gs.DistributedOptimizer(scaled, shard=True, group=group)
            optimizer.minimize(tf.Variable([1.0, 2.0], use_resource=True) * 2)

        self.assertRegex(str(in_threads.run(2, work)[0]), "is part of a cond.*leave it out")
        self.assertRaisesRegex(TypeError, "'shard'", gs.reduce_gradients, [], shard=True)


def adam_on_perceptron(x, ids, wrap, **options):
    return train_op(wrap(OPTIMIZERS["adam"](), **options), models.perceptron(x, ids))


class CheckpointTest(support.TestCase):
    def assertHolds(self, path, steps):
        wanted = models.train_alone(adam_on_perceptron, steps)
        self.assertCountEqual(dict(tf.train.list_variables(path)), wanted)
        for name, value in wanted.items():
            self.assertSame(tf.train.load_variable(path, name).shape, value.shape)
            self.assertClose(tf.train.load_variable(path, name), value, 2e-5)

    def train(self, last_step, open_session):
        with tf.Graph().as_default(), mock.patch.object(buckets, "BUCKET_BYTES", 50000):
            placeholders = models.inputs()
            train = adam_on_perceptron(*placeholders, gs.DistributedOptimizer, shard=True)
            read_step = tf.identity(tf.train.get_global_step())
            with open_session([tf.train.StopAtStepHook(last_step=last_step)]) as sess:
                step = sess.run_step_fn(lambda step_context: step_context.session.run(read_step))
                while not sess.should_stop():
                    sess.run(train, dict(zip(placeholders, map(support.mine, models.batch(step)))))
                    step += 1
        gs.barrier()

    @multiprocess(3)
    def test_hooks_write_one_processs_checkpoints_and_resume_from_them(self):
        folder = gs.broadcast_object(self.create_tempdir().full_path)
        options = {"checkpoint_dir": folder, "save_checkpoint_steps": 3, "save_summaries_steps": 0}
        self.train(4, lambda hooks: gs.MonitoredTrainingSession(hooks=hooks, **options))
        if not gs.is_chief():
            options["checkpoint_dir"] = None
        self.train(
            6,
            lambda hooks: tf.train.MonitoredTrainingSession(
                hooks=[gs.InitBarrierHook(), *hooks], **options
            ),
        )
        for step in [0, 3, 4, 6] * gs.is_chief():
            self.assertHolds(f"{folder}/model.ckpt-{step}", step)
        gs.barrier()

    @multiprocess()
    def test_a_plain_checkpoint_goes_on_sharded(self):
        folder = gs.broadcast_object(self.create_tempdir().full_path)
        with tf.Graph().as_default(), tf.Session() as sess:
            placeholders = models.inputs()
            train = adam_on_perceptron(*placeholders, lambda optimizer: optimizer)
            sess.run(tf.global_variables_initializer())
            sess.run(train, dict(zip(placeholders, models.batch(0))))
            if gs.is_chief():
                tf.train.Saver().save(sess, f"{folder}/plain")
        with tf.Graph().as_default(), gs.Session() as sess:
            placeholders = models.inputs()
            train = adam_on_perceptron(*placeholders, gs.DistributedOptimizer, shard=True)
            gs.initialize(sess, checkpoint_dir=folder)
            sess.run(train, dict(zip(placeholders, map(support.mine, models.batch(1)))))
            gs.gather_slots(sess)
            if gs.rank() == 1:
                self.assertHolds(tf.train.Saver().save(sess, f"{folder}/sharded"), 2)
        gs.barrier()


if __name__ == "__main__":
    testing.main()
