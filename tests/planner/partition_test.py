"""Plans for whole graphs, against the graphs themselves. No process is started."""

import functools
import os
import random

import architectures
import numpy as np
import splitting
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.partition.nodes import Unsplittable

MODELS = {
    "convnet": architectures.convnet,
    "unrolled_lstm": architectures.unrolled_lstm,
    "dynamic_lstm": architectures.dynamic_lstm,
    "time_major_lstm": functools.partial(architectures.dynamic_lstm, time_major=True),
    "translator": architectures.translator,
    "transformer": architectures.transformer,
    "gan": architectures.gan,
    "word_vectors": architectures.word_vectors,
}


class Case(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(tf.Graph().as_default())

    def use_v2(self, v2=True):
        """As a script has it that only disables eager execution."""
        if v2:
            tf.enable_control_flow_v2()
            tf.enable_resource_variables()
            self.addCleanup(tf.disable_control_flow_v2)
            self.addCleanup(tf.disable_resource_variables)

    def train(self, model, size=3):
        loss, feeds = model()
        numbers = np.random.RandomState(0)
        batches = [feeds(numbers, *shape) for shape in [(7, 4), (size, 5), (5, 5)]]
        return splitting.compare([loss], batches, size, [architectures.training(loss)], True)


class ModelsTest(Case):
    @parameterized.parameters(("convnet", False), ("dynamic_lstm", True), ("gan", False))
    def test_it_is_split_and_trains_as_one_process(self, name, v2):
        self.assertTrainsAsOneProcess(name, v2)

    @parameterized.parameters((name, number % 2 == 1) for number, name in enumerate(MODELS))
    @support.slow
    def test_all_models(self, name, v2):
        self.assertTrainsAsOneProcess(name, v2)

    @parameterized.parameters((name, number % 2 == 0) for number, name in enumerate(MODELS))
    @support.exhaustive
    def test_all_models_with_the_other_control_flow(self, name, v2):
        self.assertTrainsAsOneProcess(name, v2)

    def assertTrainsAsOneProcess(self, name, v2):
        self.use_v2(v2)
        split = self.train(MODELS[name])
        self.assertGreater(split.plan.work.heavy_share, 0.95)
        self.assertEqual([each for each in split.plan.collectives if each.step_id], [])

    @support.slow
    def test_seeded_dropout_in_a_loop(self):
        split = self.train(functools.partial(architectures.dynamic_lstm, seed=1))
        self.assertGreater(split.plan.work.heavy_share, 0.95)

    def test_gradients_are_reduced_together_and_unseeded_masks_are_never_sent(self):
        loss, feeds = architectures.transformer(layers=2, seed=None)
        step = tf.train.AdamOptimizer().minimize(loss, var_list=tf.trainable_variables()[1:])
        split = splitting.Split([loss], feeds(np.random, 6, 4), 2, [step])
        self.assertEqual([each.op for each in split.plan.collectives], ["sum", "sum"])


def rows_of(numbers, *counts):
    return [numbers.normal(size=(count, 4)) for count in counts]


class GraphsTest(Case):
    def compare(self, build, **options):
        x = tf.placeholder(tf.float32, [None, 4])
        results = tf.nest.flatten(build(x @ architectures.variable("w", 4, 4)))
        fetches = [each for each in results if tf.is_tensor(each)]
        targets = [each for each in results if not tf.is_tensor(each)]
        batches = [{x: rows} for rows in rows_of(np.random.RandomState(0), 5, 3, 8, 4)]
        return splitting.compare(fetches, batches, 3, targets, optimizes=True, **options)

    def with_gradient(self, loss):
        return [loss, *tf.gradients(loss, tf.trainable_variables())]

    @parameterized.parameters(False, True)
    @support.slow
    def test_control_flow_that_depends_on_all_rows(self, v2):
        self.use_v2(v2)

        def build(x):
            def turn(count, y):
                inner = tf.while_loop(
                    lambda i, z: i < 2, lambda i, z: (i + 1, tf.sin(z) + y), (0, y)
                )[1]
                return count + 1, inner - 0.1 * tf.reduce_mean(y, 0)

            goes_on = lambda count, y: (count < 4) & (tf.reduce_max(y) < 5)  # noqa: E731
            y = tf.while_loop(goes_on, turn, (0, x))[1]
            y = tf.cond(tf.reduce_mean(x) > 0, lambda: y * tf.reduce_sum(y), lambda: tf.cos(y))
            return self.with_gradient(tf.reduce_mean(tf.map_fn(tf.reduce_sum, y) ** 2) * 0.01)

        self.assertIn("Sin", self.compare(build, tolerance=2e-3).split_types())

    def test_a_function_is_split_inside(self):
        self.use_v2()
        function = tf.function(lambda x: tf.tanh(x) * tf.reduce_mean(x), autograph=False)
        split = self.compare(lambda x: self.with_gradient(tf.reduce_sum(function(x))))
        self.assertIn("TanhGrad", split.split_types())

    def test_what_only_the_chief_can_run_runs_once_on_whole_tensors(self):
        seen = []

        def build(x):
            doubled = tf.py_func(lambda rows: seen.append(len(rows)) or rows * 2, [x], tf.float32)
            length = tf.strings.length(tf.as_string(x, precision=1))
            with tf.control_dependencies([tf.assert_less(x, 100.0), tf.summary.histogram("x", x)]):
                return x + doubled, length, tf.linalg.qr(x)[1], tf.boolean_mask(x, x[:, 0] > 0)

        self.compare(build)
        self.assertEqual(seen, [5, 5, 3, 3, 8, 8, 4, 4])  # The whole graph, and the plan.

    def test_a_write_that_only_a_fetch_waits_for_is_made_on_every_worker(self):
        def build(x):
            loss = tf.reduce_mean(x * x)
            with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.1).minimize(loss)]):
                return tf.identity(loss), tf.metrics.mean(x)[1]

        self.compare(build)

    def test_a_read_that_races_with_a_write_goes_first(self):
        x, counter = tf.placeholder(tf.float32, [None, 4]), tf.Variable(0.0)
        increment, total = counter.assign_add(1).op, tf.Variable(0.0)
        add = total.assign_add(tf.reduce_mean(x) * counter).op
        feeds = {x: np.ones((4, 4))}
        split = splitting.Split([], feeds, 2, [increment, add])
        for _ in range(20):
            split.run(feeds)
        for copies in split.variables:
            self.assertEqual(copies.read([total.op.name]), [sum(range(20))])

    def test_rows_that_disagree_are_an_error_as_in_the_whole_graph(self):
        x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 4])
        feeds = {x: np.ones((4, 4)), y: np.ones((5, 4))}
        split = splitting.Split([x @ tf.eye(4) + y], feeds, 2)
        self.assertRaises(tf.errors.InvalidArgumentError, split.run, feeds)

    def test_an_update_in_a_loop_is_refused(self):
        x, total = tf.placeholder(tf.float32, [None, 4]), tf.Variable(0.0, use_resource=True)
        last = tf.while_loop(lambda t: t < 3, lambda t: total.assign_add(tf.reduce_sum(x)), [0.0])
        with self.assertRaisesRegex(Unsplittable, "inside a loop"):
            splitting.Split([last], {x: np.ones((4, 4))}, 2)


def random_op(choices, tensors):
    x = choices.choice(tensors[-4:])
    rank, other = x.shape.ndims, choices.choice(tensors)
    axis, size = choices.randrange(max(1, rank)), tf.shape(x)
    alike = [t for t in tensors if t.shape.ndims == rank and t.known == x.known]
    options = [lambda: tf.sin(x), lambda: x * tf.reduce_mean(other), lambda: x[None]][
        : 2 + (rank < 4)
    ]
    if rank:
        order = choices.sample(range(rank), rank)
        options += [
            lambda: tf.transpose(x, order),
            lambda: x * choices.choice(alike),
            lambda: choices.choice([tf.reduce_mean, tf.reduce_max])(
                x, axis, choices.random() < 0.5
            ),
            lambda: x - tf.reduce_sum(x, axis, True) * 0.1,
            lambda: tf.concat([x, choices.choice(alike)], axis),
            lambda: tf.reshape(x, tf.stack([*tf.unstack(size)[:axis], -1])),
            lambda: tf.reshape(x, tf.stack([-1, *tf.unstack(size)[axis + 1 :]])),
            lambda: tf.reshape(tf.cos(tf.reshape(x, [-1])), size),
            lambda: tf.nn.softmax(x, axis),
            lambda: tf.cumsum(x, axis) * 0.3,
            lambda: tf.tile(x, [1 + (a == axis) for a in range(rank)]),
            lambda: x[(slice(None),) * axis + (slice(None, None, 2),)],
            lambda: x / tf.cast(size[axis], tf.float32),
            lambda: tf.tensordot(x, x, [list(range(1, rank))] * 2) * 0.1,
        ]
    result = choices.choice(options)()
    if result.shape.ndims is None:
        return x
    is_same = (
        result.op.type in ("Sin", "Mul", "Sub", "RealDiv", "Softmax") and result.op.inputs[0] is x
    )
    result.known = x.known if is_same else object()
    return result


class RandomGraphsTest(Case):
    @parameterized.parameters(range(30 if os.environ.get("GRAPHSYNC_SLOW_TESTS") else 6))
    def test_with_their_gradients(self, seed):
        choices, numbers = random.Random(seed), np.random.RandomState(seed)
        rows = choices.choice([None, None, 4])
        x = tf.placeholder(tf.float32, [rows, choices.choice([None, 4]), 2])
        tensors = [x * architectures.variable("w", 2)]
        tensors[0].known = object()  # Tensors that share it have the same shape.
        for _ in range(10):
            tensors.append(random_op(choices, tensors))
        loss = tf.add_n([tf.reduce_mean(tf.sin(each)) for each in tensors[-3:]])
        fetches = [loss, tensors[-1], *tf.gradients(loss, [x, *tf.trainable_variables()])]
        lengths = [4] * 3 if x.shape.as_list()[1] else [4, 1, 3]
        shapes = [(rows or count, length, 2) for count, length in zip([4, 3, 5], lengths)]
        split = splitting.Split(fetches, {x: np.zeros(shapes[0])}, 3)
        batches = [{x: numbers.normal(size=shape)} for shape in shapes]
        batches = [each for each in batches if (split.plan.rows_in({x.name: each[x]}) or 0) >= 3]
        splitting.compare(fetches, batches, 3, tolerance=2e-3)


if __name__ == "__main__":
    testing.main()
