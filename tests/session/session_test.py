"""initialize, assert_in_sync and the sessions, with no ps."""

import glob
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import compat, testing
from graphsync.testing import multiprocess


def counting_model():
    """Each step takes 1 from w, whose first value differs from worker to worker."""
    with tf.device(gs.replica_device_setter()):
        w = tf.get_variable("w", initializer=100.0 + gs.rank())
        step = tf.train.get_or_create_global_step()
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
        return w, optimizer.minimize(w * 1.0, step)


def saved(directory, name):
    return tf.train.load_variable(directory, name)


class InitializeTest(support.TestCase):
    def write_checkpoint(self, directory):
        with tf.Graph().as_default(), tf.Session() as sess:
            tf.Variable(7.0, name="w")
            tf.Variable(93, name="global_step", dtype=tf.int64)
            sess.run(tf.global_variables_initializer())
            return tf.train.Saver().save(sess, os.path.join(directory, "model"), 93)

    @multiprocess(3)
    def test_workers_get_the_chiefs_values_by_name(self):
        names = ["a", "b", "text", "half"]
        values = {"a": [gs.rank()] * 2, "b": 10.0 + gs.rank(), "text": f"{gs.rank()}"}
        values["half"] = tf.cast(gs.rank() + 1, tf.bfloat16)
        made = {
            n: tf.Variable(values[n], name=n) for n in (names if gs.is_chief() else names[::-1])
        }
        own = tf.Variable(gs.rank(), name=f"only_on_{gs.rank()}")
        local = tf.Variable(gs.rank(), collections=[tf.GraphKeys.LOCAL_VARIABLES])
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [gs.rank()]), -1)
        others = [own, local, table.lookup(tf.constant(1))]
        tf.get_default_graph().finalize()
        with tf.Session() as sess:
            for _ in range(2):
                self.assertIsNone(gs.initialize(sess))
            results = sess.run(made)
            self.assertEqual([*results["a"], results["b"], results["text"]], [0, 0, 10, b"0"])
            self.assertEqual(float(results["half"]), 1)
            self.assertEqual(sess.run(others), [gs.rank()] * 3)
            self.assertTrue(sess.graph.finalized)

    @multiprocess()
    def test_loaded_weights_survive_unless_init_op_is_given(self):
        loaded, fresh = tf.Variable(0.0), tf.Variable(1.0 + gs.rank())
        with gs.Session() as sess:
            if gs.is_chief():
                sess.run(loaded.assign(5.0))
            gs.initialize(sess, var_list=[loaded])
            self.assertEqual(sess.run([loaded, fresh]), [5, 1 + gs.rank()])
            gs.initialize(sess, init_op=tf.global_variables_initializer())
            self.assertEqual(sess.run([loaded, fresh]), [0, 1])

    @multiprocess()
    def test_only_the_chief_reads_the_checkpoint_even_in_a_moved_folder(self):
        directory = Path(self.create_tempdir()) / "moved here"
        if gs.is_chief():
            first = self.create_tempdir("first").full_path
            self.write_checkpoint(first)
            shutil.move(first, directory)
        w, _ = counting_model()
        with gs.Session() as sess:
            self.assertEndsWith(
                gs.initialize(sess, checkpoint_dir=directory), "moved here/model-93"
            )
            self.assertEqual(sess.run([w, tf.train.get_global_step()]), [7, 93])

    @parameterized.parameters(
        ("model-93.data*", b"\0" * 12),
        ("model-93.index", b"junk"),
        ("model-93.index", None),
        ("checkpoint", b"{{"),
    )
    @multiprocess()
    def test_a_corrupt_checkpoint_fails_everywhere(self, pattern, content):
        if gs.is_chief():
            self.write_checkpoint(self.shared_dir)
            path = next(Path(self.shared_dir).glob(pattern))
            path.write_bytes(content) if content else path.unlink()
        counting_model()
        with gs.Session() as sess, self.assertRaises(gs.Error) as caught:
            gs.initialize(sess, checkpoint_dir=self.shared_dir)
        self.assertIn(os.path.join(self.shared_dir, pattern.split(".")[0]), str(caught.exception))

    @multiprocess()
    def test_different_shapes_raise(self):
        tf.get_variable("kernel", [2, 3 + gs.rank()])
        with gs.Session() as sess, self.assertRaisesRegex(
            gs.MismatchError, r"(?s)kernel.*2,3.*2,4"
        ):
            gs.initialize(sess)

    @multiprocess(3)
    def test_drift_is_named_and_nan_is_none(self):
        tf.Variable(np.full(3, np.nan if gs.rank() else -np.nan), name="diverged")
        tf.Variable(float(gs.rank()), trainable=False, name="statistic")
        drifting = tf.Variable(tf.ones([200000]), name="drifting")  # It is hashed in pieces.
        nudge, start = drifting[-1].assign(1 + 1e-6), tf.global_variables_initializer()
        tf.get_default_graph().finalize()
        with tf.Session() as sess:
            sess.run(start)
            gs.assert_in_sync(sess)
            if gs.rank() == 2:
                sess.run(nudge)
            with self.assertRaisesRegex(
                gs.MismatchError, "(?s)workers: drifting\n.*0, 1:.*worker 2:"
            ):
                gs.assert_in_sync(sess)

    @multiprocess()
    def test_the_config_keeps_what_the_user_set(self):
        given = tf.ConfigProto(inter_op_parallelism_threads=7)
        config = gs.session_config(given)
        self.assertEqual(config.inter_op_parallelism_threads, 7)
        self.assertEqual(
            config.intra_op_parallelism_threads, max(1, len(os.sched_getaffinity(0)) // 2)
        )
        self.assertEqual(given.intra_op_parallelism_threads, 0)
        self.assertEqual((gs.target(), gs.cluster_spec().as_dict()), ("", {}))

    @multiprocess()
    def test_saved_graphs_open_without_graphsync(self):
        x = tf.placeholder(tf.float32, name="x")
        w, train = counting_model()
        y = tf.multiply(x, w, name="y")
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train)
            if gs.is_chief():
                tf.train.Saver().save(sess, self.shared_dir + "/model")
                tf.saved_model.simple_save(sess, self.shared_dir + "/export", {"x": x}, {"y": y})
                command = [sys.executable, support.PROGRAMS / "predict.py", self.shared_dir]
                self.assertIn("predictions: 198.0 198.0 198.0", support.run(command).succeeded())


class ExportTest(support.TestCase):
    def test_a_thread_may_export_the_graph_while_we_add_to_it(self):
        """As a Supervisor's does. A new node reaches the C graph before Python's table of nodes."""
        with tf.Graph().as_default() as graph, ThreadPoolExecutor(1) as thread:
            exports, add_op = [], graph._add_op

            def export_first(*args):
                exports.append(thread.submit(graph.as_graph_def, add_shapes=True))
                wait(exports, 0.2)
                add_op(*args)

            graph.finalize()
            with mock.patch.object(graph, "_add_op", export_first), compat.unfinalized(graph):
                tf.constant(1, name="ours")
            self.assertEqual([node.name for node in exports[0].result().node], ["ours"])


class Monitored:
    """Holds with a ps and without."""

    def test_hooks_summaries_and_checkpoints(self):
        for last_step in (5, 8):
            with tf.Graph().as_default():
                w, train = counting_model()
                tf.summary.scalar("w", w)
                directory = self.shared_dir if gs.is_chief() else self.shared_dir + "/never"
                hooks = [tf.train.StopAtStepHook(last_step=last_step)]
                steps = 0
                with gs.MonitoredTrainingSession(checkpoint_dir=directory, hooks=hooks) as sess:
                    while not sess.should_stop():
                        sess.run(train)
                        steps += 1
                gs.barrier()
            self.assertEqual(steps, {5: 5, 8: 3}[last_step])
            self.assertEqual(saved(self.shared_dir, "w"), 100 - last_step)
        self.assertFalse(os.path.exists(self.shared_dir + "/never"))
        events = [
            e for f in glob.glob(self.shared_dir + "/events*") for e in tf.train.summary_iterator(f)
        ]
        self.assertIn("w_1", {value.tag for event in events for value in event.summary.value})

    def check_all_stop_at_step_4(self, before_step=lambda step: None, data=tf.no_op, hooks=()):
        fetched = data()
        with tf.control_dependencies([fetched]):
            _, train = counting_model()
        steps = 0
        with gs.MonitoredTrainingSession(checkpoint_dir=self.shared_dir, hooks=hooks) as sess:
            while not sess.should_stop():
                before_step(steps + 1)
                sess.run(train)
                steps += 1
        self.assertEqual(gs.allgather_object(steps), [4] * gs.size())
        self.assertEqual([saved(self.shared_dir, name) for name in ("w", "global_step")], [96, 4])

    def test_uneven_data(self):
        batches = tf.data.Dataset.range([6, 4, 5][gs.rank()])
        with tf.device(gs.worker_device()):
            batch = tf.data.make_one_shot_iterator(batches).get_next()
        self.check_all_stop_at_step_4(data=lambda: batch)

    def test_one_worker_asks_to_stop(self):
        self.check_all_stop_at_step_4(
            hooks=[tf.train.StopAtStepHook(last_step=4)] * (gs.rank() == 1)
        )

    def test_scaffold(self):
        w, _ = counting_model()
        load = w.assign(3.0)
        scaffold = tf.train.Scaffold(init_fn=lambda _, sess: sess.run(load))
        with gs.MonitoredTrainingSession(scaffold=scaffold) as sess:
            self.assertEqual(sess.run(w), 3)
            self.assertNotEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)
        self.assertEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)

    def test_the_hook_for_tensorflows_own_session(self):
        w, train = counting_model()
        with tf.train.MonitoredTrainingSession(
            gs.target(),
            is_chief=gs.is_chief() or not gs.target(),
            config=gs.session_config(),
            hooks=[gs.InitBarrierHook()],
            max_wait_secs=20,  # TensorFlow's 30 s sleep would overrun it.
        ) as sess:
            sess.run(train)
            self.assertEqual(sess.run(w), 99)


@support.everywhere(workers=3)
class MonitoredTest(Monitored, support.TestCase):
    pass


@support.everywhere(workers=2, ps=1)
class MonitoredPsTest(Monitored, support.TestCase):
    pass


if __name__ == "__main__":
    testing.main()
