"""Small graphs that have each misled a planner, against a plain Session. `h` is split by rows."""

import architectures
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.auto.running import Way
from graphsync.partition import plan as planning
from graphsync.partition.inference.assumptions import History
from graphsync.partition.lowering.lowered import graph_def_of
from graphsync.partition.step import step as steps
from partition import splitting

ROWS = (5, 4, 8, 6)
RUNS = len(ROWS)


def with_gradient(result):
    weights = tf.cast(tf.reshape(tf.range(tf.size(result)), tf.shape(result)), tf.float32)
    loss = tf.reduce_sum(tf.sin(result + weights))
    return [result, *tf.gradients(loss, tf.trainable_variables())]


class GraphsCase(splitting.Case):
    def setUp(self):
        super().setUp()
        self.x, self.level = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [])
        self.flag, self.is_high = tf.placeholder(tf.bool, []), self.level > 0

    def compare(self, build, split_runs=RUNS, **options):
        results = tf.nest.flatten(build(self.x @ architectures.variable("w", 4, 4)))
        fetches = [each for each in results if tf.is_tensor(each)]
        targets = [each for each in results if not tf.is_tensor(each)]
        numbers = np.random.RandomState(0)
        batches = [
            {self.x: numbers.normal(size=(rows, 4)), self.level: level, self.flag: level > 0}
            for rows, level in zip(ROWS, (-1, 1, -1, 1))
        ]
        job = splitting.compare(fetches, batches, 3, targets, **{"optimizes": True, **options})
        self.assertEqual(job.split_runs, split_runs, job.reasons)
        return job


def growing(body, start):
    shapes = tf.TensorShape([]), tf.TensorShape([None, 4])
    turn = lambda i, total: (i + 1, body(total, tf.cast(i, tf.float32)))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, turn, (0, start), shapes)[1]


def in_an_array(h, is_high):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False, clear_after_read=False)
    return array.write(0, h).write(1, tf.concat([h, -h], 0)).read(tf.cast(is_high, tf.int32))


def doubled_with_labels(h, is_high):
    rows = tf.cond(is_high, lambda: tf.concat([h, h * 1.1], 0), lambda: h * 1)
    return rows * tf.cond(is_high, lambda: tf.tile(h[:, :1], [2, 1]), lambda: h[:, :1] * 1)


LENGTHS = {
    "doubled_with_labels": doubled_with_labels,
    "a_loop_that_joins": lambda h, _: growing(lambda total, i: tf.concat([total, h * i], 0), h),
    "an_array_of_two_lengths": in_an_array,
    "a_transposed_branch": lambda h, p: tf.cond(
        p, lambda: tf.reshape(tf.transpose(h), [-1]), lambda: h[:, 0]
    ),
    "cut_after_a_cond": lambda h, p: (tf.cond(p, lambda: tf.tile(h, [2, 1]), lambda: h) * 2)[
        : tf.shape(h)[0]
    ],
    "cut_after_a_loop": lambda h, _: (growing(lambda t, _: tf.tile(t, [2, 1]), h) * 2)[
        : tf.shape(h)[0]
    ],
}


class LengthsTest(GraphsCase):
    @parameterized.named_parameters(
        (f"{name}_v{1 + v2}", name, v2) for name in LENGTHS for v2 in (False, True)
    )
    def test_a_length_that_changes(self, name, v2):
        self.use_v2(v2)
        self.compare(lambda h: with_gradient(LENGTHS[name](h, self.is_high)))

    def test_joined_batches_stay_split_through_a_cond(self):
        job = self.compare(lambda h: tf.reduce_sum(doubled_with_labels(h, self.is_high)))
        self.assertEqual([each.op for each in job.lowered.collectives], ["sum"])

    def test_lengths_that_were_equal_by_chance(self):
        a, b = (tf.placeholder(tf.float32, [None, None]) for _ in range(2))
        joined = tf.reshape(tf.concat([a, b], 1) * tf.Variable(2.0), [-1, tf.shape(a)[1]])
        shapes = [(4, 4, 4), (4, 2, 4), (5, 1, 3), (6, 3, 6)]
        batches = [{a: np.random.rand(n, i), b: np.random.rand(n, j)} for n, i, j in shapes]
        job = splitting.compare([joined], batches, 2)
        self.assertEqual((job.split_runs, len(job.plans)), (4, 2))

    @parameterized.parameters((4, 5), (2, 4))
    def test_rows_that_disagree_are_an_error_as_in_the_whole_graph(self, first, second):
        other = tf.placeholder(tf.float32, [None, 4])
        feeds = {self.x: np.ones((first, 4)), other: np.ones((second, 4))}
        with splitting.Job(2) as job, self.assertRaises(tf.errors.InvalidArgumentError):
            job.run([self.x @ tf.eye(4) + other], feeds)

    def test_a_single_row_does_not_hide_a_mismatch(self):
        h = self.x @ tf.eye(4)
        with splitting.Job(2) as job, self.assertRaises(tf.errors.InvalidArgumentError):
            job.run([tf.concat([h, h], 0) + h], {self.x: np.ones((2, 4))})

    def test_one_picture_is_not_split(self):
        picture = tf.placeholder(tf.float32, [None, 8, 8, 3])
        seen = tf.nn.conv2d(picture * 2 - 1, tf.ones([3, 3, 3, 4]), 1, "SAME")
        job = splitting.compare([seen], [{picture: np.ones((1, 8, 8, 3))}], 2)
        self.assertEqual((job.split_runs, job.reasons), (0, ["its batch has a single row"]))


class ControlFlowTest(GraphsCase):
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
            return with_gradient(tf.reduce_mean(tf.map_fn(tf.reduce_sum, y) ** 2) * 0.01)

        self.assertIn("Sin", self.compare(build, tolerance=2e-3).split_types())

    @parameterized.parameters(3, 5)
    def test_the_gradient_of_a_loop_around_a_branch_that_the_sizes_rule_out(self, limit):
        def turn(total, _):
            return tf.cond(tf.shape(total)[1] > limit, lambda: tf.sin(total), lambda: total + 1)

        self.compare(lambda h: with_gradient(growing(turn, h)), optimizes=False)

    def test_a_merge_has_no_input_twice(self):
        """TensorFlow would warn of it in every step. The sizes show which branch is taken."""

        def build(h):
            result = tf.cond(tf.shape(h)[1] > 3, lambda: h * 2, lambda: h * 3)
            return result, result.op.outputs[1] + 0

        job = self.compare(build)
        merges = [n for n in graph_def_of([job.lowered], True).node if n.op == "Merge"]
        self.assertEqual([len(merge.input) for merge in merges], [1])

    def test_a_function_is_split_inside(self):
        self.use_v2()
        function = tf.function(lambda x: tf.tanh(x) * tf.reduce_mean(x), autograph=False)
        self.assertIn("TanhGrad", self.compare(lambda x: with_gradient(function(x))).split_types())

    @parameterized.parameters(
        ("flag", False), ("flag", True), ("is_high", False), ("is_high", True)
    )
    def test_an_update_outside_a_cond_runs_whichever_branch_uses_it(self, predicate, v2):
        self.use_v2(v2)

        def build(h):
            with tf.control_dependencies(
                [tf.Variable(tf.zeros([4])).assign_add(tf.reduce_mean(h, 0))]
            ):
                tracked = tf.identity(h)
            return tf.cond(getattr(self, predicate), lambda: tracked, lambda: 2 * h)

        self.compare(build)

    @parameterized.parameters(False, True)
    def test_an_update_that_grappler_may_drop_is_left_to_it(self, v2):
        self.use_v2(v2)

        def build(h):
            with tf.control_dependencies([tf.Variable(0.0).assign_add(1.0)]):
                tracked = tf.identity(h)
            return tf.cond(tf.constant(1) > 2, lambda: tracked + 1, lambda: 2 * h)

        self.assertRegex(self.compare(build, split_runs=0).reasons[0], "only Grappler knows")

    @parameterized.parameters(False, True)
    def test_an_update_in_a_loop(self, v2):
        self.use_v2(v2)

        def build(h):
            total = tf.Variable(0.0, use_resource=True)

            def turn(count, y):
                with tf.control_dependencies([total.assign_add(tf.reduce_mean(y))]):
                    return count + 1, tf.tanh(y + total.read_value())

            return tf.while_loop(lambda count, _: count < 3, turn, (0, h), parallel_iterations=1)[1]

        self.assertIn("Tanh", self.compare(build).split_types())

    @parameterized.parameters(
        ("flag", False), ("is_high", False), ("is_high", True), ("variable", False)
    )
    def test_a_cond_chooses_the_data(self, predicate, v2):
        self.use_v2(v2)

        def batches(rows):
            data = np.random.RandomState(rows).normal(size=(40, 4)).astype(np.float32)
            return tf.data.make_one_shot_iterator(
                tf.data.Dataset.from_tensor_slices(data).batch(rows)
            )

        def build(_):
            way = (
                tf.Variable(True, False).value()
                if predicate == "variable"
                else getattr(self, predicate)
            )
            chosen = tf.cond(way, batches(5).get_next, batches(7).get_next)
            return with_gradient(chosen @ architectures.variable("v", 4, 4))[::2]

        self.assertIn("MatMul", self.compare(build, compares=True).split_types())


class StateTest(GraphsCase):
    def test_what_only_the_chief_can_run_runs_once_on_whole_tensors(self):
        seen = []

        def build(x):
            doubled = tf.py_func(lambda rows: seen.append(len(rows)) or rows * 2, [x], tf.float32)
            length = tf.strings.length(tf.as_string(x, precision=1))
            with tf.control_dependencies([tf.assert_less(x, 100.0), tf.summary.histogram("x", x)]):
                return x + doubled, length, tf.linalg.qr(x)[1], tf.Print(x, [], first_n=0) * 2

        self.compare(build, compares=True)
        self.assertEqual(seen, [5, 5, 4, 4, 8, 8, 6, 6])  # The plain Session, and the plan.

    def test_a_write_that_only_a_fetch_waits_for_is_made_on_every_worker(self):
        def build(x):
            loss = tf.reduce_mean(x * x)
            with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.1).minimize(loss)]):
                return tf.identity(loss), tf.metrics.mean(x)[1]

        self.compare(build)

    def test_a_read_that_races_with_a_write_goes_first(self):
        counter, total = tf.Variable(0.0), tf.Variable(0.0)
        targets = [counter.assign_add(1).op, total.assign_add(tf.reduce_mean(self.x) * counter).op]
        with splitting.Job(2) as job:
            job.run_alone([], None, splitting.initializers())
            for _ in range(20):
                job.run([], {self.x: np.ones((4, 4))}, targets)
            job.assert_copies_are_equal()
            self.assertEqual(job.sess.run(total), sum(range(20)))

    def test_a_run_that_fails_on_one_worker_writes_nothing(self):
        """The check leads to no collective, and one update comes before it."""
        early, late = tf.Variable(0.0), tf.Variable(0.0)
        checked = tf.check_numerics(self.x * early.assign_add(1.0), "a NaN")
        with tf.control_dependencies([checked]):
            update = late.assign_add(1.0).op
        rows = np.ones((4, 4))
        with splitting.Job(2) as job:
            job.run_alone([], None, splitting.initializers())
            job.run([], {self.x: rows}, [update])
            rows[-1] = np.nan
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "a NaN"):
                job.run([], {self.x: rows}, [update])
            self.assertEqual(job.sess.run([early, late]), [2, 1])
            self.assertLen(job.lowered.collectives, 1)

    def test_a_step_cannot_be_changed(self):
        step = steps.read(steps.Request(tf.get_default_graph(), [self.x * 2], [], [self.x], {}))
        self.assertRaises(AttributeError, setattr, step.order[-1], "inputs", ())
        self.assertRaises(AttributeError, setattr, step, "order", ())

    def test_an_op_that_draws_and_is_not_stateful_runs_once(self):
        """The plan fetches what was pooled both split and whole."""
        pictures = tf.reshape(tf.tile(self.x @ tf.eye(4), [1, 64]), [-1, 16, 16, 1])
        pooled = tf.nn.fractional_avg_pool(pictures * np.random.rand(16, 16, 1), [1, 1.7, 1.7, 1])[
            0
        ]
        with splitting.Job(3) as job:
            whole, split = job.run(
                [pooled, pooled + pictures[:, :1, :1] * 0], {self.x: np.ones((6, 4))}
            )
        self.assertEqual(job.ways, [Way.SET_UP])
        self.assertSame(split, whole)
        self.assertSame(whole, np.broadcast_to(whole[0], whole.shape))


def dropout(h):
    return tf.nn.dropout(h, rate=0.5, seed=1)


class SeededTest(GraphsCase):
    @parameterized.parameters("call", "cond", "loop")
    def test_in_a_function(self, place):
        """The first run is whole, and shows the kernels."""
        self.use_v2()
        build = {
            "call": tf.function(dropout, autograph=False),
            "cond": lambda h: tf.cond(self.is_high, lambda: dropout(h), lambda: dropout(-h)),
            "loop": lambda h: tf.while_loop(
                lambda i, _: i < 2, lambda i, y: (i + 1, dropout(y)), (0, h), parallel_iterations=1
            )[1],
        }[place]
        self.compare(lambda h: with_gradient(build(h)), len(ROWS) - 1, compares=True)

    def test_in_a_loop_with_a_shape_from_outside(self):
        def build(h):
            shape = tf.shape(h)
            turn = lambda i, y: (i + 1, y * tf.random_uniform(shape, seed=1))  # noqa: E731
            return tf.while_loop(lambda i, _: i < 2, turn, (0, h), parallel_iterations=1)[1]

        self.compare(build)

    @parameterized.parameters(tf.random_uniform.__name__, tf.random_normal.__name__)
    def test_each_worker_makes_its_own_rows_between_whole_runs(self, name):
        noisy = self.x @ tf.eye(4) + getattr(tf, name)(tf.shape(self.x), seed=7)
        with splitting.Job(3, compares=True, least_skipping_draw=1) as job, tf.Session() as plain:
            for number, rows in enumerate([3, 9, 5, 7, 4, 2, 6, 6, 5, 8]):
                feeds = {self.x: np.ones((rows, 4))}
                run = job.run_alone if number in (0, 1, 7) else job.run
                self.assertSame(run([noisy], feeds)[0], plain.run(noisy, feeds))
        self.assertLen(job.lowered.streams, 1)
        self.assertEqual([each.op for each in job.lowered.collectives], ["gather"])


class CudnnTest(splitting.Case):
    @parameterized.parameters(("lstm", 0.0), ("gru", 0.5))
    def test_it_is_planned_split_and_counted(self, mode, dropout):
        """No kernel for it runs here."""
        x, weights = tf.placeholder(tf.float32, [None, 5, 4]), tf.Variable(tf.zeros([160]))
        state = tf.zeros([1, tf.shape(x)[0], 4])
        given = {"input_h": state, "input_c": state if mode == "lstm" else 0.0, "params": weights}
        outputs = tf.raw_ops.CudnnRNN(
            input=tf.transpose(x, [1, 0, 2]), rnn_mode=mode, dropout=dropout, **given
        )
        update = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(outputs[0]))
        step = steps.read(steps.Request(tf.get_default_graph(), [], [update], [x], {}))
        plan = planning.make(step, {x.name: np.ones((6, 5, 4), np.float32)}, History())
        self.assertEqual((plan.cost.products, plan.cost.product_share), (6 * 6 * 5 * 160, 1))
        self.assertEqual([each.op for each in plan.lower().collectives], ["sum"])


if __name__ == "__main__":
    testing.main()
