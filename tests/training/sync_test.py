"""The gradient sync and the check for drift, against NumPy. No process is started."""

import contextlib
import itertools
import os
import random
from unittest import mock

import in_threads
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.runtime import api
from graphsync.training import drift

SGD = tf.train.GradientDescentOptimizer
SIZE, UPDATES, RATE, NORM = 2, 3, 0.1, 0.7


class Recipe:
    """One way to train w, with gradient w - (the mean of the worker's rows)."""

    def __init__(self, seed):
        choose = random.Random(seed).choice
        self.op, self.passes = choose(["mean", "sum"]), choose([1, 1, 2, 3])
        self.is_weighted = self.op == "mean" and choose([False, True])
        self.wrappers = [choose(["scale", "again"]) for _ in range(choose([0, 1, 2]))]
        if self.wrappers.count("scale") == 2:
            self.wrappers.pop()
        self.scales_inside = "scale" not in self.wrappers and choose([False, True])
        self.way = choose(["minimize", "compute", "tf.gradients", "reducer"])
        if self.way == "reducer" and (self.passes > 1 or self.is_weighted):
            self.way = "compute"
        if self.way in ("tf.gradients", "reducer") and "scale" in self.wrappers:
            self.way = "compute"
        if self.way == "tf.gradients":
            self.wrappers = []
        self.clips = self.way != "minimize" and choose([False, True])
        self.scope, self.is_resource = choose(["a", "gradients", "x/y"]), choose([False, True])
        numbers = np.random.RandomState(seed)
        counts = numbers.randint(1, 5, (UPDATES * self.passes, SIZE))
        self.rows = [[numbers.normal(size=(count, 2)) for count in each] for each in counts]

    def train(self, group):
        def scaled(inner):
            scale = tf.train.experimental.DynamicLossScale(8, increment_period=2)
            return tf.train.experimental.MixedPrecisionLossScaleOptimizer(inner, scale)

        w, x = tf.Variable([1.0, -1.0], use_resource=self.is_resource), tf.placeholder(tf.float32)
        x.set_shape([None, 2])
        loss = tf.reduce_mean(tf.reduce_sum(tf.square(w - x), 1)) / 2
        optimizer = gs.DistributedOptimizer(
            scaled(SGD(RATE)) if self.scales_inside else SGD(RATE),
            self.op,
            weight=tf.shape(x)[0] if self.is_weighted else None,
            accumulate=self.passes,
            group=group,
        )
        for name in self.wrappers:
            optimizer = (
                scaled(optimizer)
                if name == "scale"
                else gs.DistributedOptimizer(optimizer, self.op)
            )
        with tf.name_scope(self.scope):
            if self.way == "minimize":
                train = optimizer.minimize(loss, var_list=[w])
            else:
                if self.way == "compute":
                    gradients = [optimizer.compute_gradients(loss, [w])[0][0]]
                else:
                    gradients = tf.gradients(loss, [w], name="slopes")
                if self.way == "reducer":
                    gradients = gs.reduce_gradients(gradients, self.op, group=group)
                if self.clips:
                    gradients, _ = tf.clip_by_global_norm(gradients, NORM)
                train = optimizer.apply_gradients(zip(gradients, [w]))
        with in_threads.session() as sess:
            for rows in self.rows:
                sess.run(train, {x: rows[group.rank()]})
            return sess.run(w)

    def wanted(self):
        def clipped(gradient, does):
            return gradient * min(1, NORM / np.linalg.norm(gradient)) if does else gradient

        w, clips_own = np.array([1.0, -1.0]), self.way == "tf.gradients"
        for update in range(UPDATES):
            passes = self.rows[update * self.passes : (update + 1) * self.passes]
            batches = list(itertools.chain(*passes))
            own = [clipped(w - rows.mean(0), self.clips and clips_own) for rows in batches]
            mean = np.average(own, 0, list(map(len, batches)) if self.is_weighted else None)
            total = mean * (SIZE if self.op == "sum" else 1)
            w = w - RATE * clipped(total, self.clips and not clips_own)
        return w


class CompositionTest(support.TestCase):
    @parameterized.parameters(range(40 if os.environ.get("GRAPHSYNC_SLOW_TESTS") else 12))
    def test_random_recipes(self, seed):
        recipe = Recipe(seed)
        shown = {name: value for name, value in vars(recipe).items() if name != "rows"}
        for found in in_threads.run(SIZE, recipe.train):
            self.assertNotIsInstance(found, Exception, (shown, found))
            np.testing.assert_allclose(found, recipe.wanted(), 1e-4, 1e-5, err_msg=str(shown))

    def test_what_alltoall_and_reducescatter_give_is_not_reduced(self):
        def work(group):
            w = tf.Variable([0.0, 0.0])
            (own,) = tf.gradients(w * [[1.0, 2.0], [10.0, 20.0]][group.rank()], w)
            moved = [gs.alltoall(own, group=group)[0], gs.reducescatter(own, group=group)]
            with in_threads.session() as sess:
                return list(map(list, sess.run(gs.reduce_gradients(moved, group=group))))

        self.assertEqual(in_threads.run(2, work), [[[1.5, 15], [8.25]]] * 2)

    def test_an_unknown_option_is_named(self):
        self.assertRaisesRegex(TypeError, "'wieght'", gs.DistributedOptimizer, SGD(1.0), wieght=1)
        self.assertRaisesRegex(TypeError, "'accumulate'", gs.reduce_gradients, [], accumulate=2)


class DriftTest(support.TestCase):
    def train(self, change, steps=20, allows=False):
        """`change(rank, step)` is added to the weight before each step."""

        def work(group):
            w, fed = tf.Variable(1.0, name="kernel"), tf.placeholder(tf.float32, [])
            gs.allow_drift([w] * allows)
            train = gs.DistributedOptimizer(SGD(0.01), group=group).minimize(w * group.rank())
            nudge = w.assign_add(fed)
            with in_threads.session() as sess:
                for step in range(steps):
                    done.append(step)
                    sess.run(nudge, {fed: change(group.rank(), step)})
                    sess.run(train)
                return sess.run(w)

        done = []
        return in_threads.run(2, work), max(done) + 1

    @parameterized.parameters((0, 2), (5, 8))
    def test_it_stops_the_job_and_names_the_variable(self, when, stopped_at):
        outcomes, steps = self.train(lambda rank, step: rank * (step == when))
        self.assertEqual(steps, stopped_at)
        for outcome in outcomes:
            self.assertRegex(str(outcome), "different weights: kernel differs.*initialize")

    def test_what_is_mended_after_the_first_step_or_allowed_goes_on(self):
        self.assertClose(self.train(lambda rank, step: rank * [1, -1, 0][min(step, 2)])[0], 0.9)
        self.assertClose(self.train(lambda rank, step: rank, allows=True)[0], [0.9, 20.9])

    def test_rounding_is_evened_out(self):
        (first, second), _ = self.train(lambda rank, step: 1e-6 * rank * (step == 0))
        self.assertEqual(first, second)

    @parameterized.product(step_secs=[1e-4, 0.1, 5], check_secs=[1e-3, 1, 30])
    def test_later_checks_take_a_thousandth_of_the_time(self, step_secs, check_secs):
        schedule, now, step, checks = drift.Schedule(0), 0, 0, []
        for _ in range(300):
            now, step = now + (schedule.next_step - step) * step_secs, schedule.next_step
            schedule.note_check(step, now, now + check_secs)
            now += check_secs
            checks.append(step)
        self.assertEqual(checks[0], 2)
        self.assertLessEqual(checks[1], 4)
        self.assertLessEqual(check_secs / ((checks[-1] - checks[-2]) * step_secs), 0.001001)


@contextlib.contextmanager
def no_job():
    api.forget()
    try:
        yield
    finally:
        api.forget()


class NoInitTest(support.TestCase):
    def test_with_no_launcher_a_ported_model_runs_alone(self):
        with no_job(), tf.Graph().as_default(), tf.Session() as sess:
            w = tf.Variable(1.0)
            train = gs.DistributedOptimizer(SGD(1.0)).minimize(gs.allreduce(w) * gs.size())
            gs.initialize(sess)
            sess.run(train)
            self.assertEqual((sess.run(w), gs.rank(), gs.is_initialized()), (0, 0, False))

    @parameterized.parameters(
        "OMPI_COMM_WORLD_RANK", "TF_CONFIG", "WORLD_SIZE", "GRAPHSYNC_CLAIMED"
    )
    def test_with_a_sign_of_one_it_does_not(self, variable):
        with no_job(), mock.patch.dict(os.environ, {variable: "2"}):
            self.assertRaisesRegex(gs.SetupError, "call graphsync.init", gs.rank)

    @testing.multiprocess(mpi=False)
    def test_an_answer_that_was_given_before_init_is_not_taken_back(self):
        rank = gs.rank()
        with support.free_addresses(2) as addresses:
            cluster = gs.broadcast_object({"worker": addresses})
            gs.shutdown()
            with no_job():
                self.assertEqual(gs.size(), 1)
                with self.assertRaisesRegex(gs.SetupError, "used before init"):
                    gs.init(cluster=cluster, job_name="worker", task_index=rank)
                gs.shutdown()


if __name__ == "__main__":
    testing.main()
