"""Ordinary mistakes and endings: each gets its message, and correct scripts get none."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import compat, testing
from graphsync.cluster import firewall, host, launcher, mailbox, server, world
from graphsync.ps import limits
from graphsync.runtime import api
from graphsync.testing import multiprocess
from graphsync.training import drift

SGD = tf.train.GradientDescentOptimizer


def train(train_op, start, steps=6):
    with tf.Session() as sess:
        start(sess)
        for _ in range(steps):
            sess.run(train_op)


def plain_initializer(sess):
    sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])


WAYS = {
    "optimizer": lambda loss, w: gs.DistributedOptimizer(SGD(0.1)).minimize(loss),
    "stand-in": lambda loss, w: hvd.DistributedOptimizer(
        SGD(0.1), backward_passes_per_step=2
    ).minimize(loss),
    "reducer": lambda loss, w: SGD(0.1).apply_gradients(
        gs.reduce_gradients(SGD(1).compute_gradients(loss))
    ),
    "by hand": lambda loss, w: w.assign_sub(hvd.allreduce(tf.gradients(loss, w)[0])),
}


class ForgottenStepsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.w = tf.Variable([1.0, gs.rank()], name="kernel")
        self.loss = tf.reduce_sum(self.w * (gs.rank() + 1))

    @parameterized.parameters(*WAYS)
    @multiprocess()
    def test_no_init_barrier(self, way):
        with self.assertRaisesRegex(gs.MismatchError, "kernel differs.*graphsync.initialize"):
            train(WAYS[way](self.loss, self.w), plain_initializer)

    @parameterized.parameters(*WAYS)
    @multiprocess()
    def test_a_correct_script_goes_on(self, way):
        with support.warnings(self):
            train(WAYS[way](self.loss, self.w), gs.initialize, 30)

    @multiprocess()
    def test_an_optimizer_that_is_not_wrapped(self):
        train_op = tf.train.AdamOptimizer().minimize(self.loss)
        with self.assertRaisesRegex(gs.SetupError, "kernel is applied, but never averaged"):
            train(train_op, gs.initialize)
        gs.allow_drift([self.w])
        train(train_op, gs.initialize)

    @multiprocess()
    def test_a_script_that_averages_by_itself(self):
        (own,) = tf.gradients(self.loss, self.w)
        through_python = tf.py_func(gs.allreduce, [own], tf.float32)
        steps = [SGD(1.0).apply_gradients([(g, self.w)]) for g in (own, through_python)]
        with tf.Session() as sess:
            gs.initialize(sess)
            sess.run(steps[0], {own: gs.allreduce(sess.run(own))})
            sess.run(steps[1])
            self.assertSame(sess.run(self.w), [-2, -3])

    @multiprocess()
    def test_a_timed_save_waits_for_a_step(self):
        step, nudge = tf.train.get_or_create_global_step(), self.w.assign_add([1, 0])
        train_op = gs.DistributedOptimizer(SGD(0.1)).minimize(self.loss, step)
        hook = tf.train.CheckpointSaverHook(self.shared_dir, save_secs=3600)
        with self.assertRaisesRegex(gs.MismatchError, "kernel differs"):
            with gs.MonitoredTrainingSession(hooks=[hook]) as sess:
                for number in range(6):
                    if number == 5 and gs.is_chief():
                        hook._timer._every_secs = 0
                        sess.run(nudge)
                    sess.run(train_op)
        self.assertEndsWith(tf.train.latest_checkpoint(self.shared_dir), "-0")

    @multiprocess()
    def test_a_train_op_that_never_runs_holds_no_save_back(self):
        count = tf.train.get_or_create_global_step().assign_add(1)
        gs.DistributedOptimizer(SGD(0.1)).minimize(self.loss)
        with gs.MonitoredTrainingSession(
            checkpoint_dir=self.shared_dir, save_checkpoint_steps=2
        ) as sess:
            for _ in range(8):
                sess.run(count)
            gs.barrier()
            self.assertNotEndsWith(tf.train.latest_checkpoint(self.shared_dir), "-0")

    @parameterized.product(in_function=[False, True], broadcasts=[False, True])
    @multiprocess()
    def test_eager_steps(self, in_function, broadcasts):
        with support.eager_mode():
            w = tf.Variable(100.0 * gs.rank(), name="kernel", use_resource=True)

            def step():
                with tf.GradientTape() as tape:
                    loss = w * w
                w.assign_sub(hvd.DistributedGradientTape(tape).gradient(loss, w) / 10)

            def run(step):
                for number in range(6):
                    step()
                    if broadcasts and number == 0:
                        hvd.broadcast_variables([w], 0)

            step = tf.function(step) if in_function else step
            if broadcasts:
                run(step)
                self.assertSameEverywhere(w.numpy())
            else:
                self.assertRaisesRegex(gs.MismatchError, "kernel differs", run, step)

    @multiprocess()
    def test_a_function_that_several_others_call(self):
        with support.eager_mode():
            inner = tf.function(lambda x: gs.allreduce(x, "sum"), autograph=False)
            outers = [tf.function(lambda x, n=n: inner(x) + n, autograph=False) for n in (1, 2)]
            self.assertEqual([f(tf.constant(1.0)).numpy() for f in [*outers, inner]], [3, 4, 2])

    @parameterized.parameters(25, 100)
    @multiprocess()
    def test_no_checkpoint_holds_weights_that_have_drifted(self, period):
        self.enter_context(mock.patch.object(drift, "_EARLY_SECS", 0))
        step, nudge = tf.train.get_or_create_global_step(), self.w.assign_add([1, 0])
        train_op = gs.DistributedOptimizer(SGD(0.1)).minimize(self.loss, step)
        options = {"checkpoint_dir": self.shared_dir, "save_checkpoint_steps": period}
        with self.assertRaisesRegex(gs.MismatchError, "kernel differs"):
            with gs.MonitoredTrainingSession(**options) as sess:
                for number in range(60):
                    if number == 49 and gs.is_chief():
                        sess.run(nudge)
                    sess.run(train_op)
        self.assertEndsWith(tf.train.latest_checkpoint(self.shared_dir), f"-{25 * (period == 25)}")

    @multiprocess()
    def test_a_counter_that_races_with_the_rate(self):
        class ByHand(tf.train.Optimizer):
            def apply_gradients(self, pairs, global_step=None, name=None):
                return tf.group([v.assign(v - rate * gradient) for gradient, v in pairs])

        step = tf.train.get_or_create_global_step()
        rate = tf.cast(tf.cast(step, tf.int32), tf.float32)
        update = gs.DistributedOptimizer(ByHand(False, "ByHand")).minimize(self.loss)
        train_op = tf.group(update, step.assign(step + 1))
        with tf.Session(config=support.threads(4)) as sess:
            gs.initialize(sess)
            for _ in range(1000):
                sess.run(train_op)
            self.assertSame(sess.run(self.w), np.array([1, 0]) - 1.5 * sum(range(1000)))

    @multiprocess()
    def test_no_checkpoint_loses_accumulated_passes(self):
        optimizer = gs.DistributedOptimizer(SGD(1.0), accumulate=3)
        train_op = optimizer.minimize(self.loss, tf.train.get_or_create_global_step())
        saver, saved_at = tf.train.Saver(), []
        listener = mock.Mock(after_save=lambda *_: saved_at.append(passes))
        hook = tf.train.CheckpointSaverHook(
            self.shared_dir, 1e-9, saver=saver, listeners=[listener]
        )
        passes, path = 0, self.create_tempdir().full_path + "/model"
        with gs.MonitoredTrainingSession(hooks=[hook]) as sess:
            for passes in range(1, 8):  # noqa: B007
                sess.run(train_op)
            with self.assertRaisesRegex(gs.SetupError, "would lose 1 pass"):
                saver.save(compat.raw_session(sess), path)
        self.assertEqual(saved_at, [0, 3, 6] * gs.is_chief())
        self.assertFalse(tf.train.checkpoint_exists(path))

    def test_nor_does_that_of_a_single_process(self):
        with tf.Graph().as_default(), tf.Session() as sess:
            train_op = gs.DistributedOptimizer(SGD(1.0), accumulate=2).minimize(tf.Variable(1.0))
            gs.initialize(sess)
            sess.run(train_op)
            with self.assertRaisesRegex(gs.SetupError, "would lose 1 pass"):
                tf.train.Saver().save(sess, self.create_tempdir().full_path + "/model")


def estimator(folder):
    def model_fn(features, mode):
        loss = tf.get_variable("kernel", initializer=float(gs.rank())) * features
        update = gs.DistributedOptimizer(SGD(1.0)).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    return tf.estimator.Estimator(model_fn, folder.full_path)


class EstimatorTest(support.TestCase):
    def setUp(self):
        super().setUp()
        if not hasattr(tf, "estimator"):
            self.skipTest("this TensorFlow has no Estimator")

    @multiprocess()
    def test_without_the_hook(self):
        with self.assertRaisesRegex(gs.MismatchError, "kernel differs.*InitBarrierHook"):
            estimator(self.create_tempdir()).train(lambda: tf.constant(1.0), steps=5)

    @parameterized.product(then=["exit", "barrier"], hook=["graphsync", "stand-in"])
    @multiprocess()
    def test_run_again_with_the_chief_at_max_steps(self, then, hook):
        for attempt in ("first", "second"):
            hooks = [
                gs.InitBarrierHook() if hook == "graphsync" else hvd.BroadcastGlobalVariablesHook(0)
            ]
            if attempt == "first" or not gs.is_chief():
                model = estimator(self.create_tempdir(attempt))
            model.train(lambda: tf.constant(1.0), hooks, max_steps=3)
        self.assertEqual(str(model.latest_checkpoint())[-2:] == "-3", gs.is_chief())
        if then == "barrier":
            gs.barrier()


class SavedStateTest(support.TestCase):
    def build(self):
        from tensorflow.python.ops import lookup_ops

        tables = [
            lookup_ops.MutableHashTable(tf.string, tf.int64, -1),
            tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, -1, -2, -3),
        ]
        local = tf.Variable(0, collections=[tf.GraphKeys.LOCAL_VARIABLES], name="local")
        saver = tf.train.Saver([local, *tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)])
        keys = [tf.constant("a"), tf.constant([7], tf.int64)]
        fill = [
            tables[0].insert(keys[0], tf.constant(5, tf.int64)),
            tables[1].insert(keys[1], [2.0]),
            local.assign(9),
        ]
        return saver, fill, [tables[0].lookup(keys[0]), tables[1].lookup(keys[1])[0], local]

    @multiprocess()
    def test_all_that_the_saver_restores_reaches_every_worker(self):
        for restoring in (False, True):
            with tf.Graph().as_default(), gs.Session() as sess:
                saver, fill, reads = self.build()
                if restoring:
                    gs.initialize(sess, checkpoint_dir=self.shared_dir, saver=saver)
                    self.assertEqual(sess.run(reads), [5, 2, 9])
                elif gs.is_chief():
                    sess.run(fill)
                    saver.save(sess, self.shared_dir + "/model")

    @multiprocess()
    def test_the_chiefs_position_in_its_input_is_not_given_to_all(self):
        iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(100).shard(2, gs.rank()))
        position = tf.data.experimental.make_saveable_from_iterator(iterator)
        tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, position)
        saver, row = tf.train.Saver(), iterator.get_next()
        with gs.Session() as sess:
            gs.initialize(sess, checkpoint_dir=self.shared_dir, saver=saver)
            self.assertEqual(sess.run(row), gs.rank())
            if gs.is_chief():
                saver.save(sess, self.shared_dir + "/model")
            with self.assertRaisesRegex(gs.SetupError, "only the chief's position.*Leave the"):
                gs.initialize(sess, checkpoint_dir=self.shared_dir, saver=saver)


class EndingsTest(support.TestCase):
    @parameterized.parameters(0, 1)
    @multiprocess()
    def test_a_worker_with_no_data_is_named(self, empty):
        batch = tf.data.make_one_shot_iterator(
            tf.data.Dataset.range(9 * (gs.rank() != empty))
        ).get_next()
        loss, step = (
            tf.Variable(1.0) * tf.cast(batch, tf.float32),
            tf.train.get_or_create_global_step(),
        )
        train_op = gs.DistributedOptimizer(SGD(1.0)).minimize(loss, step)
        with support.warnings(self, f"worker {empty} finished at step 0", rank=1 - empty):
            with gs.MonitoredTrainingSession() as sess:
                while not sess.should_stop():
                    sess.run(train_op)

    @parameterized.parameters("has left", "waits at its session's end")
    @multiprocess()
    def test_a_loop_that_rewinds_cannot_spin(self, peer):
        total = gs.allreduce(tf.constant(1.0))
        with gs.MonitoredTrainingSession() if "waits" in peer else tf.Session() as sess:
            if gs.is_chief():
                with self.assertRaisesRegex(
                    tf.errors.UnknownError, "keeps catching.*worker 1 finished"
                ):
                    for _ in range(1000):
                        try:
                            sess.run(total)
                        except tf.errors.OutOfRangeError:
                            pass

    @multiprocess(mpi=False, backend="grpc")
    def test_a_handler_that_raises_ends_the_job(self):
        messages = api.current().mailbox
        messages.on("test", lambda *_: {}["the cause"])
        with self.assertRaisesRegex(gs.PeerFailedError, 'worker 1, .*"test" messages.*the cause'):
            gs.barrier()  # The message may reach worker 1 before it has left this.
            if gs.is_chief():
                messages.send(api.current().layout.workers[1], "test")
            gs.barrier() if gs.is_chief() else time.sleep(1) or gs.barrier()

    @multiprocess(1)
    def test_a_ps_that_is_a_bare_server(self):
        self.enter_context(mock.patch.object(mailbox, "_HUNG_UP_SECS", 0.5))
        with support.free_addresses(2) as (worker, ps):
            cluster = {"worker": [worker], "ps": [ps]}
            bare = tf.train.Server(cluster, "ps", 0, start=False)
            firewall.admit_only(int(ps.split(":")[1]), None)
            bare.start()
            server.keep_for_ever(bare)
            with self.assertRaisesRegex(gs.Error, "ps 0 .*has not called graphsync.init"):
                support.rejoin(cluster=cluster, job_name="worker")


class LimitsTest(support.TestCase):
    @multiprocess(1, 1)
    def test_a_variable_over_2_gib_is_refused_before_it_is_allocated(self):
        with tf.device(gs.replica_device_setter()):
            tf.reduce_sum(
                tf.get_variable("huge", [540_000_000], initializer=tf.zeros_initializer())
            )
        with gs.Session() as sess:
            self.assertRaisesRegex(
                gs.SetupError, "huge has 2.01 GiB.*partitioner", gs.initialize, sess
            )

    @parameterized.parameters(False, True)
    @support.slow
    @multiprocess(2, 1)
    def test_it_works_while_only_its_rows_are_sent(self, resource):
        self.enter_context(mock.patch.object(limits, "MESSAGE_BYTES", 1000))
        with tf.device(gs.replica_device_setter()):
            table = tf.get_variable("table", [100, 4], use_resource=resource)
            loss = tf.reduce_sum(tf.nn.embedding_lookup(table, [1, 2]))
            train_op = gs.DistributedOptimizer(tf.train.AdagradOptimizer(1.0)).minimize(loss)
            saver = tf.train.Saver()
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train_op)
            self.assertRaisesRegex(gs.SetupError, "partitioner", sess.run, table)
            self.assertRaisesRegex(
                gs.SetupError, "sharded", saver.save, sess, self.shared_dir + "/a"
            )

    @multiprocess()
    def test_a_long_list_costs_calls_in_proportion(self):
        def calls(length):
            events = []
            gs.barrier()
            sys.setprofile(lambda frame, *_: events.append(frame.f_code.co_filename))
            result = gs.allreduce([float(number + gs.rank()) for number in range(length)])
            sys.setprofile(None)
            self.assertSame(result, np.arange(length) + 0.5)
            return sum("transport" not in name and "engine.py" not in name for name in events)

        self.assertLess(calls(8000), 11 * calls(800))


class AloneTest(support.TestCase):
    @parameterized.parameters(
        ({"TF_CONFIG": '{"sparseCluster": {"worker": {"1": "a:1"}}, "task": {}}'}, "sparseCluster"),
        ({"TF_CONFIG": '{"cluster_spec": {"worker": ["a:1"]}}'}, 'under the key "cluster"'),
        ({"TF_CONFIG": '{"task": {"type": "worker", "index": 2}}'}, "lists the others"),
        ({"HOROVOD_SIZE": "4", "HOROVOD_RANK": "0"}, "Gloo.*HOROVOD_SIZE=4"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, "torchrun"),
        ({"SM_HOSTS": '["algo-1","algo-2"]'}, "SageMaker"),
    )
    def test_a_cluster_that_cannot_be_joined_is_named(self, environment, message):
        self.addCleanup(api.forget)
        with mock.patch.dict(os.environ, environment):
            self.assertRaisesRegex(gs.SetupError, message, gs.init)
            if "TF_CONFIG" not in environment:
                gs.init(backend="local")

    @parameterized.parameters("PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
    @multiprocess()
    def test_a_launcher_that_gives_only_a_rank_is_joined(self, variable):
        others = {k: v for k, v in os.environ.items() if not k.endswith(("_RANK", "_SIZE"))}
        with mock.patch.dict(os.environ, {**others, variable: str(gs.rank())}, clear=True):
            support.rejoin()
            self.assertEqual(gs.allreduce(1, "sum"), 2)
            with mock.patch.dict(os.environ, {variable: "2"}):
                self.assertRaisesRegex(gs.SetupError, f"train alone .{variable}=2", support.rejoin)

    def test_a_launcher_that_gives_no_size_is_refused_if_mpi_sees_one_process(self):
        with mock.patch.dict(os.environ, PALS_RANKID="0"):
            with self.assertRaisesRegex(gs.SetupError, "PALS.*but MPI sees none"):
                world._check_launcher(launcher.find_launcher(), 1, "Some MPI")

    def test_a_launcher_of_one_task_yields_to_tf_config(self):
        with mock.patch.dict(os.environ, PMI_RANK="0", PMI_SIZE="1"):
            self.assertTrue(launcher.find_launcher().yields_to_tf_config)


class QuotaTest(support.TestCase):
    @parameterized.parameters(
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}),
        ("0::/elsewhere", {"cpu.max": "200000 50000"}),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}),
    )
    def test_four_cores_of_a_large_host(self, membership, files):
        root = self.create_tempdir()
        for name, text in files.items():
            root.create_file(name, text + "\n")
        self.enter_context(mock.patch.object(host, "CGROUPS", root.full_path))
        self.enter_context(
            mock.patch.object(host, "MEMBERSHIP", root.create_file("own", membership).full_path)
        )
        info = host.my_host_info()._replace(cpus=frozenset(range(96)))
        self.assertEqual([host.cores_for(info, [info] * count) for count in (1, 2)], [4, 2])
        self.assertEqual([host.is_crowded(info.host, [info] * n) for n in (4, 5)], [False, True])


class StandInTest(support.TestCase):
    @multiprocess()
    def test_functions_as_objects_and_a_range_of_ranks(self):
        gs.shutdown()
        api.forget()
        hvd.init(range(2))
        factor = 2 + hvd.rank()
        self.assertEqual(hvd.broadcast_object(lambda step: factor * step)(5), 10)
        self.assertEqual([f() for f in hvd.allgather_object(lambda: factor)], [2, 3])

    def test_the_manifest_has_room_for_shared_memory(self):
        text = Path(support.ROOT, "launchers", "mpijob.yaml").read_text()
        self.assertRegex(text, r"(?s)sshd.*mountPath: /dev/shm.*medium: Memory")


if __name__ == "__main__":
    testing.main()
