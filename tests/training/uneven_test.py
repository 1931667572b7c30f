"""Workers with different amounts of data, against one process on all the rows."""

import uuid

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import compat, testing
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer


def momentum():
    """It acts on every row that a sparse gradient has, so it shows a row too many."""
    return tf.train.MomentumOptimizer(0.1, 0.5)


def share(step, rank):
    """Of a batch of 12 rows. In some steps a worker gets none."""
    cuts = [(0, 1, 5, 12), (0, 7, 7, 12), (0, 0, 2, 12)][step % 3]
    return slice(*cuts[rank : rank + 2])


def normalized(x, ids, normalize, training=True):
    hidden = tf.matmul(x, models.weights("w", [5, 7]))
    logits = normalize(hidden, momentum=0.5, training=training) * hidden
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=logits))


class Case(support.TestCase):
    def assertTrainsAlike(self, model, batches, steps=4, alone=None, **options):
        """`batches(step, rank)` is a worker's list of batches, or None once it has run out."""

        def build(x, ids, wrap):
            distributed = wrap is gs.DistributedOptimizer
            loss = model(x, ids) if distributed or alone is None else alone(x, ids)
            given = {name: tf.shape(x)[0] if name == "weight" else v for name, v in options.items()}
            with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                return wrap(momentum(), **given).minimize(
                    loss, tf.train.get_or_create_global_step()
                )

        def joint(step):
            everyones = [batch for rank in range(gs.size()) for batch in batches(step, rank) or ()]
            return list(map(np.concatenate, zip(*everyones)))

        wanted = models.train_alone(build, steps, joint)
        with tf.Graph().as_default(), tf.container(f"case{gs.broadcast_object(uuid.uuid4().hex)}"):
            with tf.device(gs.replica_device_setter()):
                placeholders = models.inputs()
                train = build(*placeholders, gs.DistributedOptimizer)
            with gs.Session() as sess:
                gs.initialize(sess)
                for step in range(steps):
                    for batch in batches(step, gs.rank()) or ():
                        sess.run(train, dict(zip(placeholders, batch)))
                gs.join(sess)
                found = sess.run({v.op.name: v for v in tf.global_variables()})
                gs.barrier()
        self.assertCountEqual(found, wanted)
        for name, value in wanted.items():
            np.testing.assert_allclose(found[name], value, 1e-4, 1e-4, err_msg=name)


def uneven(step, rank):
    return [[part[share(step, rank)] for part in models.batch(step)]]


def in_three_passes(step, rank):
    return [batch for part in range(3) for batch in uneven(3 * step + part, rank)]


def equal_passes(step, rank):
    return [[part[rank::3] for part in models.batch(2 * step + n)] for n in range(2)]


def running_out(step, rank):
    return [[part[rank::3] for part in models.batch(step)]] if step < [4, 1, 3][rank] else None


class Training:
    def test_weights(self):
        for model in (models.perceptron, models.embedding):
            self.assertTrainsAlike(model, uneven, weight=True)

    def test_accumulating(self):
        self.assertTrainsAlike(models.embedding, equal_passes, accumulate=2)
        self.assertTrainsAlike(models.tied_embedding, in_three_passes, accumulate=3, weight=True)

    def test_joining(self):
        self.assertTrainsAlike(models.embedding, running_out)

        def both(step, rank):
            return running_out(step, rank) and in_three_passes(step, rank)

        self.assertTrainsAlike(models.perceptron, both, accumulate=3, weight=True)

    def test_a_training_flag_that_is_a_tensor(self):
        def model(x, ids):
            return normalized(x, ids, gs.batch_normalization, tf.size(x) >= 0)

        self.addCleanup(tf.disable_control_flow_v2)
        for choose_control_flow in (tf.disable_control_flow_v2, tf.enable_control_flow_v2):
            choose_control_flow()
            self.assertTrainsAlike(
                model,
                uneven,
                alone=lambda x, ids: normalized(x, ids, tf.layers.batch_normalization),
                weight=True,
            )

    def test_a_collective_that_the_weight_cannot_reach(self):
        w = tf.Variable(1.0)
        loss = tf.while_loop(lambda x: x < 9, lambda x: gs.allreduce(x + w), [w * 1])
        with self.assertRaisesRegex(ValueError, "weight= cannot reach"):
            gs.reduce_gradients(tf.gradients(loss, [w]), weight=2)
        gs.reduce_gradients(tf.gradients(w * w, [w]), weight=2)
        with support.eager_mode():
            x = tf.constant(1.0)
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = gs.allreduce(x)
            with self.assertRaisesRegex(ValueError, "weight= cannot reach"):
                gs.reduce_gradients([tape.gradient(loss, x)], weight=2)
            gs.reduce_gradients([x])
            gs.reduce_gradients([x], weight=2)

    def test_batch_normalization_with_weights(self):
        self.assertTrainsAlike(
            lambda x, ids: normalized(x, ids, gs.batch_normalization),
            lambda step, rank: running_out(step, rank) and uneven(step, rank),
            alone=lambda x, ids: normalized(x, ids, tf.layers.batch_normalization),
            weight=True,
        )


@support.everywhere(workers=3)
class TrainingTest(Training, Case):
    pass


@support.slow
@support.everywhere(workers=3, ps=1)
class TrainingOnAPsTest(Training, Case):
    def test_the_chief_cannot_serve_an_update(self):
        with tf.device(gs.replica_device_setter()):
            train = gs.DistributedOptimizer(SGD(1.0)).minimize(tf.Variable(1.0) * 2)
        with gs.Session() as sess:
            gs.initialize(sess)
            with self.assertRaisesRegex(gs.MismatchError, "cannot be served by worker 0"):
                gs.join() if gs.is_chief() else sess.run(train)
            gs.barrier()


@support.everywhere(workers=3)
class OptionsTest(Case):
    def test_a_weight_of_zero_hides_nan(self):
        weight, fed = tf.placeholder(tf.int32, []), tf.placeholder(tf.float32, [])
        (mean,) = gs.reduce_gradients([fed], weight=weight, compression="fp16")
        with gs.Session() as sess:
            for weights, wanted in [([0, 1, 3], 1.75), ([0, 0, 0], 0)]:
                value = gs.rank() or np.nan
                self.assertEqual(sess.run(mean, {fed: value, weight: weights[gs.rank()]}), wanted)
                self.assertEqual(
                    gs.reduce_gradients([np.float32(value)], weight=weights[gs.rank()]), [wanted]
                )
                with support.eager_mode():
                    (result,) = gs.reduce_gradients(
                        [tf.constant(value * 1.0)], weight=weights[gs.rank()]
                    )
                    self.assertEqual(result.numpy(), wanted)

    def test_weights_under_a_strategy(self):
        strategy = tf.distribute.MirroredStrategy(
            ["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice()
        )
        with strategy.scope():
            variable = tf.get_variable("v", initializer=0.0)

            def step(**options):
                number = 2.0 * gs.rank() + compat.replica_number()
                return gs.DistributedOptimizer(SGD(1.0), weight=number, **options).minimize(
                    variable * number
                )

            train = strategy.group(strategy.extended.call_for_each_replica(step))
            with self.assertRaisesRegex(ValueError, "accumulate=.*strategy"):
                strategy.extended.call_for_each_replica(step, kwargs={"accumulate": 2})
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as sess:
            gs.initialize(sess)
            sess.run(train)
            self.assertClose(sess.run(variable), -np.average(range(6), weights=range(6)))

    def test_accumulating_what_tf_gradients_gives_and_clipping_the_mean(self):
        for use_optimizer in (True, False):
            variable, fed = tf.Variable(0.0), tf.placeholder(tf.float32, [])
            optimizer, loss = gs.DistributedOptimizer(SGD(1.0), accumulate=2), variable * fed
            gradient = tf.gradients(loss, [variable])[0]
            if use_optimizer:
                gradient = tf.minimum(optimizer.compute_gradients(loss, [variable])[0][0], 5)
            train = optimizer.apply_gradients([(gradient, variable)])
            with gs.Session() as sess:
                gs.initialize(sess)
                seen = [
                    sess.run(train, {fed: v + gs.rank()}) or sess.run(variable)
                    for v in (0, 6, 10, 10)
                ]
            self.assertEqual(seen, [0, -4, -4, -9 if use_optimizer else -15])

    def test_an_optimizer_in_each_of_two_groups(self):
        groups = [gs.group([0, 1]), gs.group([2])]
        variable = tf.Variable(0.0)
        trains = [
            gs.DistributedOptimizer(SGD(1.0), group=g).minimize(variable * gs.rank())
            for g in groups
        ]
        mine = gs.rank() // 2
        with gs.Session() as sess:
            gs.initialize(sess)
            for _ in range(2 + mine):  # Neither waits for the other.
                sess.run(trains[mine])
            self.assertEqual(sess.run(variable), [-1, -6][mine])
            gs.assert_in_sync(sess, group=groups[mine])
            with self.assertRaisesRegex(gs.SetupError, f"worker {gs.rank()} is not in the group"):
                sess.run(trains[1 - mine])
        self.assertRaisesRegex(gs.SetupError, "included", gs.barrier, group=groups[1 - mine])
        self.assertIsInstance(groups[0], gs.Group)
        gs.barrier()

    def test_gradients_of_the_new_collectives(self):
        """Each is that of the sum of all workers' losses, here worked out by differences."""
        given = np.random.RandomState(0).randn(3, 4, 2)
        given[1, 0] = given[2, :2, 0] = 0
        splits = np.array([[1, 0, 3], [2, 2, 0], [0, 1, 3]])

        def sent_to(x, rank):
            return np.concatenate([np.split(x[r], np.cumsum(splits[r]))[rank] for r in range(3)])

        def moments(x, rank):
            rows = np.concatenate([x[r, : r + 1] for r in range(3)])
            return np.stack([rows.mean(0), rows.var(0)])

        cases = [
            (lambda x: gs.allreduce(x, "product"), lambda x, r: x.prod(0)),
            (gs.reducescatter, lambda x, r: np.array_split(x.mean(0), 3)[r]),
            (
                lambda x: gs.reducescatter(x, "product"),
                lambda x, r: np.array_split(x.prod(0), 3)[r],
            ),
            (lambda x: gs.alltoall(x, splits[gs.rank()])[0], sent_to),
            (lambda x: tf.stack(gs.moments(x[: gs.rank() + 1], [0])), moments),
        ]
        for number, (ours, reference) in enumerate(cases):

            def total(x, reference=reference):
                return sum(np.sin(reference(x, rank) + rank).sum() for rank in range(3))

            wanted = np.zeros((4, 2))
            for place in np.ndindex(4, 2):
                nudge = np.zeros_like(given)
                nudge[(gs.rank(), *place)] = 1e-6
                wanted[place] = (total(given + nudge) - total(given - nudge)) / 2e-6
            x = tf.constant(given[gs.rank()])
            with self.subTest(number), gs.Session() as sess:
                self.assertClose(sess.run(tf.gradients(tf.sin(ours(x) + gs.rank()), x))[0], wanted)
                with support.eager_mode(), tf.GradientTape() as tape:
                    x = tf.constant(given[gs.rank()])
                    tape.watch(x)
                    self.assertClose(tape.gradient(tf.sin(ours(x) + gs.rank()), x), wanted)

    def test_batch_normalization_is_that_of_tf_layers(self):
        given = np.random.RandomState(0).randn(12, 2, 3, 4).astype(np.float32) + 3
        for options in [
            {},
            {"axis": 1, "fused": False, "scale": False},
            {"axis": [1, 2]},
            {"trainable": False},
        ]:
            outcomes = []
            for normalize, rows in [
                (tf.layers.batch_normalization, given),
                (gs.batch_normalization, given[share(0, gs.rank())]),
            ]:
                with tf.Graph().as_default(), tf.Session() as sess:
                    training = tf.placeholder(tf.bool, [])
                    outputs = tf.constant(rows)
                    for _ in range(2):
                        outputs = normalize(outputs * 2, momentum=0.5, training=training, **options)
                    sess.run(tf.global_variables_initializer())
                    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
                    trained, _ = sess.run([outputs, updates], {training: True})
                    state = sess.run({v.op.name: v for v in tf.global_variables()})
                    names = [v.op.name for v in tf.trainable_variables()]
                    outcomes.append((state, names, trained, sess.run(outputs, {training: False})))
            theirs, ours = outcomes
            self.assertEqual((list(ours[0]), ours[1]), (list(theirs[0]), theirs[1]))
            for name in ours[0]:
                self.assertClose(ours[0][name], theirs[0][name], 1e-4)
            for mine, whole in zip(ours[2:], theirs[2:]):
                self.assertClose(mine, whole[share(0, gs.rank())], 1e-4)
        self.assertRaisesRegex(ValueError, "no renorm", gs.batch_normalization, given, renorm=True)

    def test_training_goes_on_after_a_join(self):
        variable = tf.Variable(0.0)
        train = gs.DistributedOptimizer(SGD(1.0)).minimize(variable * 1)
        with gs.MonitoredTrainingSession() as sess:
            for epoch in range(3):
                for _ in range((gs.rank() + epoch) % 3 * 2):
                    sess.run(train)
                self.assertEqual(gs.join(sess), (2 - epoch) % 3)
                self.assertEqual(sess.run(variable), -4 * (epoch + 1))


class MisuseTest(support.TestCase):
    @multiprocess(3, deadlock_secs=0.3)
    def test_waits_in_different_groups_are_a_deadlock(self):
        pairs = [gs.group([rank, (rank + 1) % 3]) for rank in range(3)]
        with self.assertRaisesRegex(gs.DeadlockError, '(?s)worker 0: barrier "0".*2: barrier "2"'):
            gs.barrier(str(gs.rank()), group=pairs[gs.rank()])

    @parameterized.parameters("shm", "mpi")
    def test_it_is_named_everywhere_and_the_job_goes_on(self, backend):
        multiprocess(3, backend=backend)(MisuseTest.misuse)(self)

    def misuse(self):
        odd, rows = gs.rank() == 1, np.zeros(3, np.float32)

        def run(build):
            return lambda: gs.Session().run(build())

        for call, pattern in [
            (lambda: gs.group([0, 1 + odd]), r"workers 0, 2: \[0, 1\]\n  worker 1: +\[0, 2\]"),
            (lambda: gs.group([0, 1 + 6 * odd]), "worker 1: +a rank must be from 0 to 2: got 7"),
            (
                lambda: gs.alltoall(rows, [1, 1, 1 + odd]),
                r"worker 1: the splits \[1, 1, 2\] do not add up to its 3",
            ),
            (run(lambda: gs.alltoall(tf.zeros([3 + odd]))), "worker 1: the splits .* its 4 rows"),
            (
                run(lambda: gs.alltoall(tf.zeros([3]), [1, 3, -1] if odd else [1] * 3)),
                "worker 1: splits must",
            ),
            (run(lambda: gs.reducescatter(tf.zeros([3 + odd]))), r"worker 1: +float32\[4\]"),
            (lambda: gs.reduce_gradients([rows], weight=1 - 2 * odd), "negative .* on worker 1\\."),
            (
                run(lambda: gs.reduce_gradients([tf.zeros([])], weight=1 - gs.rank() ** 0.5 * 2)),
                "on workers 1, 2",
            ),
            (lambda: gs.join() if odd else gs.barrier(), "barrier .* cannot be served by worker 1"),
            (lambda: gs.join() if odd else gs.broadcast(1, 1), "cannot be served by worker 1"),
            (lambda: gs.join() if odd else gs.alltoall(rows), "by workers 0, 2, and cannot"),
            (
                lambda: gs.join() if odd else gs.allreduce(rows[gs.rank() :]),
                r"worker 2: float32\[1\]",
            ),
            (lambda: gs.join(gs.Session() if odd else None), "worker 1: +a Session"),
        ]:
            self.assertRaisesRegex(gs.MismatchError, pattern, call)
            self.assertEqual(gs.allreduce(1, "sum"), 3)
        last = gs.group([1, 2])
        if last.included():
            with self.assertRaisesRegex(gs.MismatchError, r"worker 1: .*\n  worker 2: "):
                gs.allreduce(rows[gs.rank() :], group=last)
        self.assertRaisesRegex(ValueError, "rank of the job", gs.broadcast, 1, group=last)
        self.assertRaisesRegex(ValueError, "each once", gs.group, [1, 1])
        self.assertRaisesRegex(TypeError, "graphsync.group", gs.allreduce, 1.0, group=[0, 1])
        self.assertRaisesRegex(
            ValueError, "sum", gs.DistributedOptimizer, SGD(1.0), "sum", weight=1
        )


if __name__ == "__main__":
    testing.main()
