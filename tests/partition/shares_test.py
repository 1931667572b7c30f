"""Variables of which each worker has only a share: their updates, and how they are moved."""

import contextlib
import os
import random
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized
from training.sharding_test import OPTIMIZERS

from graphsync import testing
from graphsync.auto import bundles, checkpoints, store, transfers
from graphsync.partition.layouts import Share
from graphsync.partition.lowering.products import Products
from graphsync.partition.lowering.shares import Shares
from partition import cutting, splitting


def weights(name, *shape, **options):
    initializer = tf.truncated_normal_initializer(stddev=0.3, seed=sum(name.encode()))
    return tf.get_variable(name, shape, initializer=initializer, **options)


def watching(cls, method):
    return mock.patch.object(cls, method, autospec=True, side_effect=getattr(cls, method))


def looked_up(ids):
    return tf.reduce_mean(tf.nn.embedding_lookup(weights("table", 23, 4), ids), 1)


def partitioned(ids):
    table = weights("table", 23, 4, partitioner=tf.fixed_size_partitioner(3))
    return tf.reduce_mean(tf.nn.embedding_lookup(table, ids, "div"), 1)


def sparse(ids):
    places = tf.where(ids >= 0)
    bags = tf.SparseTensor(places, tf.gather_nd(ids, places), tf.shape(ids, out_type=tf.int64))
    return tf.nn.embedding_lookup_sparse(weights("table", 23, 4), bags, None, combiner="sqrtn")


def tied(ids):
    table = weights("table", 23, 4)
    return tf.matmul(tf.reduce_mean(tf.gather(table, ids), 1), table, transpose_b=True)[:, :4]


def sampled(ids):
    given = weights("output", 23, 4), weights("bias", 23), tf.cast(ids[:, :1], tf.int64)
    return tf.nn.sampled_softmax_loss(*given, looked_up(ids), 5, 23, seed=3)[:, None] * tf.ones(4)


class Case(splitting.Case):
    def setUp(self):
        super().setUp()
        self.enter_context(cutting.even_small_tensors())

    def job(self, size=3):
        options = {"cuts": cutting.at_random(1, False), "holding": cutting.SplittingAll}
        return self.enter_context(splitting.Job(size, **options))

    def plain(self):
        return self.enter_context(contextlib.closing(tf.Session()))


class TrainingTest(Case):
    def train(self, embed, optimizer, is_resource=False, clips=False):
        """Every variable has to stay split."""
        tf.get_variable_scope().set_use_resource(is_resource)
        ids = tf.placeholder(tf.int32, [None, 3])
        loss = tf.reduce_mean(tf.square(tf.tanh(embed(ids) @ weights("dense", 4, 5)) - 0.5))
        held = tf.trainable_variables()
        gradients = tf.gradients(loss, held)
        # Or the plain run may update a weight before it has read it.
        with tf.control_dependencies([loss, *(getattr(g, "values", g) for g in gradients)]):
            if clips:
                gradients, _ = tf.clip_by_global_norm(gradients, 0.05)
            train = optimizer.apply_gradients(zip(gradients, held), tf.train.create_global_step())
        with tf.control_dependencies([train]):
            train = tf.train.ExponentialMovingAverage(0.5).apply(held)
        numbers = np.random.RandomState(0)
        batches = [{ids: numbers.zipf(1.5, [rows, 3]) % 23} for rows in (7, 9, 4)]
        options = {"cuts": cutting.at_random(1, True), "holding": cutting.SplittingAll}
        job = splitting.compare([loss], batches, 3, [train], **options)
        self.assertEmpty(job.state.replicas.store.must_stay_whole)

    @parameterized.parameters(
        (looked_up, "adam", False),
        (looked_up, "momentum", True),
        (partitioned, "momentum", False),
        (sparse, "adam", True),
        (tied, "adam", False),
        (sampled, "momentum", False),
    )
    def test_tables(self, embed, name, is_resource):
        self.train(embed, OPTIMIZERS[name](), is_resource)

    @parameterized.product(name=list(OPTIMIZERS), is_resource=[False, True])
    @support.slow
    def test_every_optimizer_with_a_clip(self, name, is_resource):
        self.train(tied, OPTIMIZERS[name](), is_resource, clips=True)

    def test_a_table_is_never_gathered_and_low_ids_are_spread(self):
        with watching(Shares, "gather") as gather:
            self.train(looked_up, tf.train.AdamOptimizer(0.1), clips=True)
        self.assertEqual({call[0][2] for call in gather.call_args_list}, {Share((4, 5))})
        owners = [Share((23, 4), True).run_of(0, 3, rank, 3)[0] for rank in range(3)]
        self.assertEqual(owners, [(0, 1)] * 3)

    def test_an_id_that_is_out_of_range_raises_and_writes_nothing(self):
        ids, job = tf.placeholder(tf.int32, [None, 3]), self.job()
        train = tf.train.AdagradOptimizer(0.1).minimize(tf.nn.l2_loss(looked_up(ids)))
        job.run_alone([], None, splitting.initializers())
        values = list(map(tf.convert_to_tensor, tf.global_variables()))
        before = job.run_alone(values)
        for wrong in (23, -1):
            with self.assertRaises(tf.errors.InvalidArgumentError):
                job.run([], {ids: [[1, 2, 3]] * 5 + [[0, wrong, 1]]}, [train])
        splitting.assert_close(values, job.run_alone(values), before, 0)

    def test_a_variable_that_shares_cannot_serve_becomes_whole(self):
        x, kernel = tf.placeholder(tf.float32, [None, 4]), weights("kernel", 4, 5)
        other = weights("other", 5, 2)
        loss = tf.nn.l2_loss(x @ kernel @ other)
        with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.1).minimize(loss)]):
            train = tf.scatter_nd_add(kernel, [[0, 1]], [1.0]).op
        options = {"cuts": cutting.at_random(1, False), "holding": cutting.SplittingAll}
        job = splitting.compare([loss], [{x: np.eye(4)}] * 2, 2, [train], **options)
        held = job.state.replicas.store
        self.assertEqual((set(held.lasting), held.must_stay_whole), ({"other"}, {"kernel"}))


class InPlaceTest(Case):
    """Products with few rows, which move activations and leave the weight where it lies."""

    def gathered_in_training(self, product, shape, rows, size, is_table=False, seed=1):
        """The layouts of what was gathered or scattered whole."""
        x, kernel = tf.placeholder(tf.float32, [None, 5]), weights("kernel", *shape)
        hidden = tf.tanh(x @ weights("small", 5, 31))
        loss = tf.reduce_mean(tf.sin(product(hidden, kernel)))
        if is_table:
            loss += tf.reduce_sum(tf.gather(kernel, [0, 3, 3]))
        held = tf.trainable_variables()
        gradients = tf.gradients(loss, held)
        with tf.control_dependencies([loss, *(getattr(g, "values", g) for g in gradients)]):
            gradients, _ = tf.clip_by_global_norm(gradients, 0.05)
            train = tf.train.MomentumOptimizer(0.5, 0.9).apply_gradients(zip(gradients, held))
        numbers = np.random.RandomState(0)
        batches = [{x: numbers.normal(size=[count, 5])} for count in (rows, rows + 1)]
        options = {"cuts": cutting.at_random(seed, False), "holding": cutting.SplittingAll}
        with watching(Shares, "gather") as gather, watching(Shares, "scatter") as scatter:
            splitting.compare([loss], batches, size, [train], **options)
        return {call[0][2].shape for call in gather.call_args_list + scatter.call_args_list}

    @parameterized.parameters(
        (lambda h, w: tf.matmul(h, w), (31, 43), False),
        (lambda h, w: tf.matmul(h, w, transpose_b=True), (43, 31), False),
        (lambda h, w: tf.matmul(h, w, transpose_b=True), (43, 31), True),
        (lambda h, w: tf.matmul(w, h, transpose_b=True), (43, 31), False),
        (lambda h, w: tf.matmul(w, tf.transpose(h), transpose_a=True), (31, 43), True),
    )
    def test_the_weight_is_used_where_it_lies(self, product, shape, is_table):
        for size, rows, is_resource in [(3, 4, False), (2, 1, True)]:
            with tf.Graph().as_default():
                tf.get_variable_scope().set_use_resource(is_resource)
                with watching(Products, "_as_matrix") as used:
                    moved = self.gathered_in_training(product, shape, rows, size, is_table, size)
                self.assertIn(Share(shape, is_table), [call[0][2] for call in used.call_args_list])
                if not is_table:  # The sum of its two gradients is whole.
                    self.assertNotIn(shape, moved)

    def test_with_many_rows_it_is_gathered(self):
        self.assertIn((31, 43), self.gathered_in_training(tf.matmul, (31, 43), 40, 2))

    def test_operands_that_do_not_match_raise(self):
        x, job = tf.placeholder(tf.float32, [None, None]), self.job(2)
        loss = tf.nn.l2_loss(x @ weights("kernel", 31, 43))
        job.run_alone([], None, splitting.initializers())
        job.run([loss], {x: np.ones([2, 31])})
        with self.assertRaises(tf.errors.InvalidArgumentError):
            job.run([loss], {x: np.ones([2, 32])})


def random_update(choices):
    """A loss and a train op, in which any of the ops may meet a share."""
    ids, shape = tf.placeholder(tf.int32, [None]), (choices.randint(2, 9), choices.randint(1, 4))
    if choices.random() < 0.3:  # Products then use it where it lies.
        shape = shape[0] + 30, shape[1] + 30
    tf.get_variable_scope().set_use_resource(choices.random() < 0.5)
    held = [weights(name, *shape) for name in "abc"]
    reads = [
        lambda v: tf.gather(v, ids % shape[0]),
        lambda v: tf.gather(tf.tanh(v), ids % shape[0]),
        lambda v: tf.one_hot(ids % shape[0], shape[0]) @ v,
        lambda v: tf.one_hot(ids % shape[0], shape[0]) @ tf.nn.l2_normalize(v),
        lambda v: tf.reduce_max(v) * tf.cast(ids[:, None] + tf.size(v), tf.float32) / 50,
    ]
    loss = tf.reduce_mean(tf.sin(sum(choices.choice(reads)(v) for v in choices.choices(held, k=3))))
    loss += choices.choice([0, 0.1]) * tf.nn.l2_loss(held[0])
    gradients = [g for g in tf.gradients(loss, held) if g is not None]
    values = [*(v + 0 for v in held), *map(tf.convert_to_tensor, gradients)]
    is_low = tf.reduce_sum(ids) % 2 < 1
    makers = [
        lambda x, y: x * y,
        lambda x, y: tf.where(x > y, x, 0.5 * y),
        lambda x, y: x / (1 + tf.norm(y, keepdims=True)),
        lambda x, y: x - tf.reduce_mean(y, 0),
        lambda x, y: tf.reshape(tf.reverse(x, [0]), shape) + y,
        lambda x, y: tf.cond(is_low, lambda: x + 1, lambda: y * x),
        lambda x, y: tf.cast(tf.reduce_all(tf.is_finite(x)), tf.float32) * y,
    ]
    for _ in range(choices.randint(0, 6)):
        values.append(choices.choice(makers)(*choices.choices(values, k=2)))
    fetches, sparse = (
        [loss, choices.choice(values)],
        [g for g in gradients if hasattr(g, "indices")],
    )
    writes = [
        lambda v, x: v.assign(tf.tanh(x)),
        lambda v, x: v.assign_sub(0.1 * x),
        lambda v, x: tf.cond(is_low, lambda: v.assign_add(0.1 * x) + 0, lambda: x),
        lambda v, x: tf.scatter_add(v, ids % shape[0], tf.gather(x, ids % shape[0]) / 9),
        lambda v, x: tf.train.AdagradOptimizer(0.1).apply_gradients([([*sparse, x][0], v)]),
    ]
    train = tf.group([*values, *fetches, *(g.values for g in sparse)])
    for variable in choices.choices(held, k=3):
        with tf.control_dependencies([train]):
            train = tf.group(choices.choice(writes)(variable, choices.choice(values)))
    return ids, fetches, train


class RandomUpdatesTest(Case):
    def check(self, seeds):
        stayed_split = 0
        for seed in seeds:
            with tf.Graph().as_default():
                print("seed", seed)
                choices, numbers = random.Random(seed), np.random.RandomState(seed)
                ids, fetches, train = random_update(choices)
                batches = [{ids: numbers.randint(0, 99, rows)} for rows in (7, 2, 8)]
                options = {"cuts": cutting.at_random(seed, False), "holding": cutting.SplittingAll}
                job = splitting.compare(fetches, batches, choices.randint(2, 4), [train], **options)
                stayed_split += bool(job.state.replicas.store.lasting)
        self.assertGreaterEqual(stayed_split, len(seeds) / 3)

    def test_a_few(self):
        self.check(range(6))

    @support.slow
    def test_more(self):
        self.check(range(6, 40))


class TransferTest(Case):
    def build(self, is_resource):
        tf.get_variable_scope().set_use_resource(is_resource)
        table = weights("table", 37, 3)
        tf.gather(table, [0])
        tf.get_variable("uniform", [2, 2, 7], initializer=tf.glorot_uniform_initializer(1))
        tf.get_variable("normal", [41], initializer=tf.random_normal_initializer(1, 2, seed=2))
        tf.get_variable("given", initializer=np.arange(60.0).reshape(20, 3))
        weights("pieces", 22, 4, partitioner=tf.fixed_size_partitioner(2))
        weights("columns", 22, 4, partitioner=tf.fixed_size_partitioner(2, axis=1))
        tf.Variable(7, name="step")
        tf.train.ExponentialMovingAverage(0.5).apply([table])
        return list(map(tf.convert_to_tensor, tf.global_variables()))

    @contextlib.contextmanager
    def only_by_rows(self):
        """No variable is ever whole in the script's graph, or in one array."""
        with mock.patch.object(store.Store, "read", side_effect=AssertionError("read whole")):
            with mock.patch.object(store.Store, "lend", side_effect=self.assertEmpty):
                with mock.patch.object(transfers, "_SHARE_AT_ONCE", 0):
                    yield

    def run_through(self, job):
        """A stand-in for a Session, as a Saver needs it."""
        sess = mock.Mock(tf.Session, graph=job.sess.graph)

        def run(end, feeds=None):
            find = job.sess.graph.as_graph_element
            feeds = {find(name): value for name, value in (feeds or {}).items()}
            end = find(end)
            is_op = isinstance(end, tf.Operation)
            return job.run_alone([], feeds, [end]) if is_op else job.run_alone([end], feeds)[0]

        sess.run = run
        return sess

    @parameterized.parameters(False, True)
    def test_seeded_initial_values_are_the_scripts_own_every_time(self, v2):
        self.use_v2(v2)
        values, job, plain = self.build(v2), self.job(), self.plain()
        unset = tf.report_uninitialized_variables()
        self.assertLen(job.run_alone([unset])[0], len(values))
        for count in (len(values), -1):  # The second time, the average races with its table.
            plain.run(splitting.initializers())
            with self.only_by_rows():
                job.run_alone([], None, splitting.initializers())
            self.assertEmpty(job.run_alone([unset])[0])
            splitting.assert_close(values, job.run_alone(values[:count]), plain.run(values), 0)
        self.assertLen(job.state.replicas.store.lasting, len(values) - 1)

    def test_any_other_initializer_and_any_other_reader_get_the_variable_whole(self):
        kernel = tf.get_variable("kernel", [6, 6], initializer=tf.orthogonal_initializer(seed=1))
        fed, job, plain = tf.placeholder(tf.float32), self.job(), self.plain()
        for fetches, targets in [
            ([], splitting.initializers()),
            ([tf.linalg.det(kernel)], []),
            ([kernel.assign(tf.transpose(kernel)) + 0], []),
            ([], [kernel.assign(0.5 * kernel + fed).op]),
            ([kernel.value()], []),
        ]:
            feeds = {fed: np.arange(36.0).reshape(6, 6)}
            wanted = plain.run([fetches, targets], feeds)[0]
            splitting.assert_close(fetches, job.run_alone(fetches, feeds, targets), wanted, 0)
        self.assertEqual(job.state.replicas.store.whole.read(["kernel"])[0].size, 0)

    @parameterized.parameters((False, False), (True, True))
    def test_checkpoints_go_both_ways_at_any_size(self, is_resource, is_sharded):
        values, saver = self.build(is_resource), tf.train.Saver(sharded=is_sharded)
        folder, plain = self.create_tempdir().full_path, self.plain()
        plain.run(splitting.initializers())
        wanted, path = plain.run(values), saver.save(plain, folder + "/plain")
        for size in (2, 5):
            job = self.job(size)
            with self.only_by_rows():
                saver.restore(self.run_through(job), path)
                path = saver.save(self.run_through(job), f"{folder}/{size}", write_meta_graph=False)
            splitting.assert_close(values, job.run_alone(values), wanted, 0)
            plain.run(splitting.initializers())
            saver.restore(plain, path)
            splitting.assert_close(values, plain.run(values), wanted, 0)
        self.assertEqual([name for name in os.listdir(folder) if "_temp" in name], [])

    def test_a_warm_start(self):
        folder = self.create_tempdir().full_path
        with tf.Graph().as_default(), tf.Session() as sess:
            old = weights("old", 30, 4)
            sess.run(old.initializer)
            wanted, path = sess.run(old), tf.train.Saver().save(sess, folder + "/model")
        new, job = weights("new", 30, 4), self.job()
        tf.train.init_from_checkpoint(path, {"old": new})
        with self.only_by_rows():
            job.run_alone([], None, [new.initializer])
        self.assertSame(job.run_alone([new.value()])[0], wanted)

    def test_a_checkpoint_that_does_not_match_changes_nothing(self):
        first, second, job = weights("first", 30, 4), weights("second", 20, 2), self.job()
        folder, plain = self.create_tempdir().full_path, self.plain()
        plain.run(splitting.initializers())
        plain.run(first.assign(first + 1))
        job.run_alone([], None, splitting.initializers())
        before, saver = job.run_alone([first.value()]), tf.train.Saver()
        for error, saved in [
            (tf.errors.NotFoundError, {"first": first}),
            (tf.errors.InvalidArgumentError, {"first": first, "second": first.value() * 1}),
        ]:
            path, tensors = folder + "/model", list(map(tf.convert_to_tensor, saved.values()))
            plain.run(
                tf.raw_ops.SaveV2(
                    prefix=path,
                    tensor_names=list(saved),
                    shape_and_slices=[""] * len(saved),
                    tensors=tensors,
                )
            )
            with self.assertRaises(error):
                saver.restore(self.run_through(job), path)
        self.assertSame(job.run_alone([first.value()]), before)
        self.assertIn(second.op.name, job.state.replicas.store.lasting)

    def test_a_save_that_stops_leaves_the_last_checkpoint_whole(self):
        values, saver, job = self.build(False), tf.train.Saver(), self.job()
        job.run_alone([], None, splitting.initializers())
        wanted, path = job.run_alone(values), self.create_tempdir().full_path + "/model"
        saver.save(self.run_through(job), path, write_meta_graph=False)
        job.run_alone([], None, splitting.initializers())
        with mock.patch.object(checkpoints.Writer, "finish", side_effect=KeyboardInterrupt):
            with self.assertRaises(KeyboardInterrupt):
                saver.save(self.run_through(job), path, write_meta_graph=False)
        plain = self.plain()
        saver.restore(plain, path)
        splitting.assert_close(values, plain.run(values), wanted, 0)


class PropertyTest(support.TestCase):
    def test_the_workers_runs_make_up_any_run_of_rows(self):
        choices = random.Random(0)
        for _ in range(300):
            shape = tuple(choices.randint(1, 7) for _ in range(choices.randint(1, 3)))
            layout, size = Share(shape, choices.random() < 0.5), choices.randint(1, 9)
            first, end = sorted(choices.sample(range(shape[0] + 1), 2))
            whole = np.arange(layout.elements).reshape(-1, *layout.row_shape)
            wanted = whole.reshape(shape)[first:end].reshape(-1, *layout.row_shape)
            shares = np.array_split(whole, size)
            found = np.full_like(wanted, -1)
            for rank in range(size):
                share = whole[rank::size] if layout.by_rows else shares[rank]
                own, places = layout.run_of(first, end, rank, size)
                self.assertLen(share, layout.own_length(rank, size))
                found[places] = share[slice(*own)]
            self.assertSame(found, wanted)

    def test_every_tensor_is_found_in_an_index_of_many_blocks(self):
        prefix, numbers = self.create_tempdir().full_path + "/model", np.random.RandomState(0)
        names = [f"{number}{'layer/' * 200}".encode() for number in range(400)]
        values = [numbers.normal(size=numbers.randint(1, 200)) for _ in names]
        writer = checkpoints.Writer(prefix.encode())
        for half in (slice(0, 150), slice(150, None)):
            writer.add([checkpoints.Entry(name, b"") for name in names[half]], values[half])
        writer.finish()
        for name, value in list(zip(names, values))[::13]:
            path, offset = bundles.place_of(prefix, name)
            self.assertSame(np.fromfile(path, count=len(value), offset=offset), value)


if __name__ == "__main__":
    testing.main()
