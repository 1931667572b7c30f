"""Placement and training on parameter servers."""

import os
import time

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import compat, testing
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer


def task_of(value):
    spec = tf.DeviceSpec.from_string(value.device)
    return spec.job, spec.task


def table_and_biases():
    with tf.device(gs.replica_device_setter()):
        table = models.weights("table", [1000, 8])
        return [table] + [models.weights(f"bias{number}", [8]) for number in range(10)]


class PlacementTest(support.TestCase):
    @multiprocess(1, 2)
    def test_strategies(self):
        self.assertEqual([task_of(v)[1] for v in table_and_biases()], [0] + [1] * 10)
        self.assertRegex(
            gs.describe_placement(), r"task:0 +1 +32,000 +99.0%\n.*task:1 +10 +320 +1.0%"
        )
        for strategy, tasks in [("round_robin", [0, 1, 0]), (lambda op: 1, [1, 1, 1])]:
            with tf.Graph().as_default(), tf.device(gs.replica_device_setter(strategy=strategy)):
                self.assertEqual(
                    [task_of(tf.Variable(tf.zeros([n])))[1] for n in (99, 1, 1)], tasks
                )
        with tf.device(gs.replica_device_setter(strategy=lambda op: 2)):
            self.assertRaisesRegex(ValueError, "from 0 to 1", tf.Variable, 0.0)
        self.assertRaisesRegex(ValueError, "balanced", gs.replica_device_setter, strategy="even")

    @multiprocess(2, 1)
    def test_an_inner_scope_wins(self):
        with tf.device(gs.replica_device_setter()):
            shared = tf.Variable(1.0, use_resource=True)
            with tf.device(gs.worker_device()):
                own = tf.Variable(float(gs.rank()), name=f"own_{gs.rank()}")
            with tf.device("/job:ps"):
                there = shared * 2
            here = there + own
        unplaced = tf.Variable(gs.rank(), collections=[tf.GraphKeys.LOCAL_VARIABLES])
        worker = ("worker", gs.rank())
        self.assertEqual(
            list(map(task_of, [shared, own, there, here])),
            [("ps", 0), worker, ("ps", None), worker],
        )
        with gs.Session() as sess:
            gs.initialize(sess)
            self.assertEqual(sess.run([here, unplaced]), [2 + gs.rank(), gs.rank()])

    @multiprocess(1, 2)
    def test_a_checkpoint_from_two_ps_opens_with_none(self):
        made = table_and_biases()
        with gs.Session() as sess:
            gs.initialize(sess)
            tf.train.Saver(sharded=True).save(sess, self.shared_dir + "/model")
            for variable in made:
                self.assertSame(
                    tf.train.load_variable(self.shared_dir, variable.op.name), sess.run(variable)
                )

    @parameterized.parameters(1, 3)
    @support.slow
    def test_a_checkpoint_restores_on_any_number_of_ps(self, count):
        multiprocess(1, count)(PlacementTest.restore)(self)

    def restore(self):
        with tf.Graph().as_default(), tf.Session() as sess:
            values = [np.full([1000, 8], 3, np.float32)] + [
                np.full([8], n, np.float32) for n in range(10)
            ]
            for name, value in zip(["table"] + [f"bias{n}" for n in range(10)], values):
                tf.Variable(value, name=name)
            sess.run(tf.global_variables_initializer())
            tf.train.Saver(sharded=True).save(sess, self.shared_dir + "/model")
        made = table_and_biases()
        with gs.Session() as sess:
            gs.initialize(sess, checkpoint_dir=self.shared_dir)
            for restored, value in zip(sess.run(made), values):
                self.assertSame(restored, value)

    @support.slow
    @multiprocess(2, 2)
    def test_workers_that_place_differently_raise(self):
        with tf.device(gs.replica_device_setter(strategy=lambda op: gs.rank())):
            tf.Variable(1.0, name="w")
        with gs.Session() as sess, self.assertRaisesRegex(gs.MismatchError, "(?s)w\n.*ps 0.*ps 1"):
            gs.initialize(sess)

    @support.slow
    @multiprocess(2, 2)
    def test_partitioned_embeddings_equal_one_process(self):
        def build(x, ids, wrap):
            table = tf.get_variable(
                "table",
                [7, 5],
                initializer=tf.ones_initializer(),
                partitioner=tf.fixed_size_partitioner(2),
            )
            if wrap is gs.DistributedOptimizer:
                self.assertEqual([task_of(part) for part in table], [("ps", 0), ("ps", 1)])
            loss = tf.reduce_mean(tf.square(tf.nn.embedding_lookup(table, ids) - x))
            return wrap(tf.train.AdagradOptimizer(0.5)).minimize(loss)

        models.assert_equals_one_process(build)


@support.everywhere(workers=2, ps=1)
class SharedStateTest(support.TestCase):
    def test_a_synchronous_step_changes_it_once(self):
        for resource, passes in [(False, 1), (True, 1), (True, 2)]:
            with tf.Graph().as_default(), tf.device(gs.replica_device_setter()):
                w, step, seen, mean = (
                    tf.Variable(0.0, name=name, use_resource=resource, trainable=name == "w")
                    for name in ("w", "step", "seen", "mean")
                )
                rows, average = (
                    tf.placeholder(tf.float32, []),
                    tf.train.ExponentialMovingAverage(0.5),
                )
                with tf.control_dependencies([mean.assign_sub((mean - rows) / 2)]):
                    update = gs.DistributedOptimizer(SGD(1.0), accumulate=passes).minimize(-w)
                with tf.control_dependencies([update]):
                    count = step.assign_add(1)
                    after = average.apply([w])
                fetches = [count, after, seen.assign_add(rows).op]
                with gs.Session() as sess:
                    gs.initialize(sess)
                    counts = [sess.run(fetches, {rows: 16})[0] for _ in range(4)]
                    self.assertEqual(
                        counts[passes - 1 :: passes], [1, 2, 3, 4][passes - 1 :: passes]
                    )
                    self.assertEqual(sess.run([w, step, mean]), [4 / passes, 4, 15])
                    self.assertEqual(sess.run(seen), 128) if resource else None
                    if resource and passes == 1:
                        self.assertEqual(sess.run(average.average(w)), 3.0625)
                    gs.barrier()

    def test_a_plain_optimizer_applies_reduced_gradients_once(self):
        with tf.device(gs.replica_device_setter()):
            w, own = tf.Variable(0.0), tf.Variable(0.0, trainable=False, name="own")
            train = SGD(1.0).apply_gradients(gs.reduce_gradients(SGD(1.0).compute_gradients(-w)))
            only_mine = own.assign(1.0)
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train)
            self.assertEqual(sess.run(w), 1)
            if gs.is_chief():
                sess.run(train)
            else:
                self.assertRaisesRegex(
                    gs.MismatchError, "changes own", sess.run, [train, only_mine]
                )

    def test_each_graph_has_variables_of_its_own(self):
        def model(start):
            with tf.Graph().as_default(), tf.device(gs.replica_device_setter()):
                w = tf.Variable(start, name="w")
                return gs.Session(), w, gs.DistributedOptimizer(SGD(1.0)).minimize(-w)

        made = []
        for start in (0.0, 100.0):
            made.append(model(start))
            gs.initialize(made[-1][0])
            if gs.is_chief():
                sess, w, _ = model(-5.0)
                sess.run(w.initializer)
        for sess, _, train in made * 2:
            sess.run(train)
        self.assertEqual([sess.run(w) for sess, w, _ in made], [2, 102])

    def test_metrics_are_each_workers_own(self):
        for resource in (False, True):
            with tf.Graph().as_default(), tf.variable_scope("", use_resource=resource):
                with tf.device(gs.replica_device_setter()):
                    mean, update = tf.metrics.mean(tf.constant(1.0 - gs.rank()))
                reset = tf.local_variables_initializer()
                with gs.Session() as sess:
                    for turn in range(2):
                        if turn == gs.rank():
                            sess.run(reset)
                            sess.run(update)
                        gs.barrier()
                    self.assertEqual(sess.run(mean), 1 - gs.rank())


class TrainingTest(support.TestCase):
    @parameterized.product(model=["perceptron", "embedding"], resource=[False, True])
    @multiprocess(2, 1)
    def test_synchronous_equals_one_process_with_a_slow_worker(self, model, resource):
        def build(x, ids, wrap):
            optimizer = wrap(tf.train.AdamOptimizer(0.01, epsilon=1e-3))
            loss = getattr(models, model)(x, ids, use_resource=resource)
            return optimizer.minimize(loss, tf.train.get_or_create_global_step())

        models.assert_equals_one_process(
            build, before_step=lambda step: time.sleep(0.05 * (step % 2 == gs.rank()))
        )

    @parameterized.parameters(False, True)
    @multiprocess(2, 1)
    def test_the_train_op_ends_after_the_one_update(self, under_v2_cond):
        with tf.device(gs.replica_device_setter()):
            w, step = tf.Variable(0.0, use_resource=True), tf.Variable(0, use_resource=True)
            pairs = [(tf.constant(1.0), w)]
            optimizer = gs.DistributedOptimizer(SGD(1.0))
            if under_v2_cond:
                if (2, 4) <= compat.VERSION <= (2, 12):
                    self.skipTest("this TensorFlow cannot place even a plain optimizer there")
                tf.enable_control_flow_v2()
                self.addCleanup(tf.disable_control_flow_v2)
            train = tf.cond(
                tf.placeholder_with_default(True, []),
                lambda: optimizer.apply_gradients(pairs, step),
                tf.no_op,
            )
        with gs.Session() as sess:
            gs.initialize(sess)
            for number in range(1, 40):
                sess.run(train)
                self.assertEqual(sess.run([w, step]), [-number, number])

    @multiprocess(2, 1)
    def test_mixing_ps_and_worker_variables_raises(self):
        with tf.device(gs.replica_device_setter()):
            shared = tf.Variable(1.0, name="shared")
        with self.assertRaisesRegex(ValueError, "shared is on a ps and own on this worker"):
            gs.DistributedOptimizer(SGD(1.0)).minimize(shared * tf.Variable(1.0, name="own"))

    @support.slow
    @multiprocess(2, 1, mpi=False)
    def test_an_asynchronous_worker_may_finish_before_another_begins(self):
        with tf.device(gs.replica_device_setter()):
            w = tf.Variable(0.0, use_resource=True)
            train = SGD(1.0).minimize(w * 1.0)
        if not gs.is_chief():
            self.assertRaises(gs.PeerFinishedError, gs.barrier)
        with gs.MonitoredTrainingSession(init_barrier=False) as sess:
            for _ in range(5):
                sess.run(train)
            self.assertEqual(sess.run(w), -5 * (gs.rank() + 1))

    @parameterized.parameters(True, False)
    @multiprocess(2, 1)
    def test_workers_wait_for_a_late_chief_up_to_max_wait_secs(self, init_barrier):
        with tf.device(gs.replica_device_setter()):
            w = tf.Variable(5.0)
        time.sleep(1 * gs.is_chief())
        with gs.MonitoredTrainingSession(init_barrier=init_barrier, max_wait_secs=20) as sess:
            self.assertEqual(sess.run(w), 5)
        with tf.Graph().as_default(), tf.device(gs.replica_device_setter()):
            tf.Variable(5.0, name="never")
            if not gs.is_chief():
                with self.assertRaisesRegex(gs.WaitTimeoutError, "initialize never.*max_wait_secs"):
                    gs.MonitoredTrainingSession(init_barrier=False, max_wait_secs=0.3)

    @multiprocess(2, 1)
    def test_a_supervisor_script(self):
        with tf.device(gs.replica_device_setter()):
            w, step = tf.Variable(0.0), tf.train.get_or_create_global_step()
            train = gs.DistributedOptimizer(SGD(1.0)).minimize(w * 1.0, step)
        supervisor = tf.train.Supervisor(is_chief=gs.is_chief(), recovery_wait_secs=0.1)
        with supervisor.managed_session(gs.target(), gs.session_config()) as sess:
            for _ in range(3):
                sess.run(train)
            self.assertEqual(sess.run([w, step]), [-3, 3])

    @multiprocess(2, 1)
    def test_a_ps_that_cannot_see_the_folder_is_an_error_at_the_start(self):
        os.chdir(self.create_tempdir().full_path)  # The ps stays where it was.
        with tf.device(gs.replica_device_setter()):
            tf.train.get_or_create_global_step()
        with self.assertRaisesRegex(gs.SetupError, "ps 0 .* cannot see the chief's folder runs"):
            gs.MonitoredTrainingSession(checkpoint_dir="runs")

    @multiprocess(2, 1, block_ps=False)
    def test_roles_and_an_idle_ps(self):
        self.assertEqual(gs.size(), 2)
        self.assertEqual(
            {job: len(a) for job, a in gs.cluster_spec().as_dict().items()}, {"worker": 2, "ps": 1}
        )
        self.assertFalse(gs.workers_done())
        if not gs.is_ps():
            self.assertEqual((gs.local_rank(), gs.local_size()), (gs.rank(), 2))
            return time.sleep(1.5)
        self.assertRaisesRegex(gs.SetupError, "ps 0", gs.rank)
        self.assertRaisesRegex(gs.SetupError, "only workers", gs.barrier)
        before = time.process_time()
        while not gs.workers_done():
            time.sleep(0.1)
        self.assertLess(time.process_time() - before, 0.3)


if __name__ == "__main__":
    testing.main()
