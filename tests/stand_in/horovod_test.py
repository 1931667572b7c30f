"""The stand-in for Horovod, against Horovod itself.

The files in horovod_results/ hold what Horovod 0.28.1 computes on two ranks, for the programs of
the same names. Where Horovod is installed, tests check that it still does.
"""

import importlib.util
import json
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import compat, testing
from graphsync.runtime import api

needs_horovod = unittest.skipUnless(importlib.util.find_spec("horovod"), "needs Horovod")
needs_tf2 = unittest.skipUnless(compat.VERSION >= (2, 11), "needs TensorFlow 2's optimizers")
RESULTS = support.ROOT / "tests" / "horovod_results"
STAND_IN = support.python("-m", "graphsync", "run", "-n", 2, "--as-horovod")


class DifferentialTest(support.TestCase):
    def assertComputesAsRecorded(self, launcher, name, env=None):
        folder = Path(self.create_tempdir())
        support.run([*launcher, support.PROGRAMS / f"{name}.py", folder], 240, env=env).succeeded()
        for rank, recorded in enumerate(json.loads((RESULTS / f"{name}.json").read_text())):
            results = json.loads((folder / f"{rank}.json").read_text())
            self.assertEqual(set(results) - {"estimator"}, set(recorded) - {"estimator"})
            for key, result in results.items():
                with self.subTest(key, rank=rank):
                    tf.nest.assert_same_structure(result, recorded[key])
                    for ours, theirs in zip(*map(tf.nest.flatten, (result, recorded[key]))):
                        if isinstance(theirs, float):
                            self.assertClose(ours, theirs, 1e-4)
                        else:
                            self.assertEqual(ours, theirs)

    @support.slow
    def test_graph_mode(self):
        self.assertComputesAsRecorded(STAND_IN, "horovod_script")

    @needs_tf2
    @support.slow
    def test_eager_mode_and_the_newest_keras(self):
        self.assertComputesAsRecorded(STAND_IN, "horovod_eager", {"TF_USE_LEGACY_KERAS": "0"})

    @unittest.skipUnless(importlib.util.find_spec("tf_keras"), "needs tf-keras")
    @support.slow
    def test_keras_2_beside_keras_3(self):
        self.assertComputesAsRecorded(STAND_IN, "horovod_eager")

    @needs_tf2
    @support.slow
    def test_keras_trains_as_one_process(self):
        command = [
            *STAND_IN,
            support.PROGRAMS / "keras_training.py",
            self.create_tempdir().full_path,
        ]
        output = support.run(command, 240, env={"TF_USE_LEGACY_KERAS": "0"}).succeeded()
        self.assertEqual(output.count("stopped: the workers train on different weights"), 2, output)

    @parameterized.parameters("horovod_script", "horovod_eager")
    @needs_horovod
    def test_horovod(self, name):
        self.assertComputesAsRecorded(support.mpirun(2), name)

    @needs_horovod
    def test_signatures(self):
        support.run(support.python(support.PROGRAMS / "horovod_names.py")).succeeded()


class StandInTest(support.TestCase):
    def test_what_is_missing_says_what_to_use(self):
        for name, advice in [("spark", "graphsync run"), ("x", "own API")]:
            self.assertRaisesRegex(NotImplementedError, f"no {name}.*{advice}", getattr, hvd, name)
            self.assertFalse(hasattr(hvd, name))
        self.assertRaisesRegex(ValueError, "only one", hvd.allreduce, 1, average=True, op=hvd.Sum)

    @support.slow
    def test_horovod_run(self):
        program = support.PROGRAMS / "horovod_run.py"
        command = support.python("-m", "graphsync", "exec", "--as-horovod", program)
        output = support.run(command, 300).succeeded()
        self.assertRegex(output, r"(?s)from worker 1.*results: \[\(0, 6\), \(1, 6\)\].*raised")

    @testing.multiprocess()
    def test_join_is_an_op_in_a_graph(self):
        total, join = hvd.allreduce(tf.constant(4.0)), hvd.join()
        with tf.Session() as sess:
            # Horovod's average counts the workers that have joined, as zeros.
            self.assertEqual(
                [sess.run(total) for _ in range(1 + hvd.rank())], [4, 2][: 1 + hvd.rank()]
            )
            self.assertEqual(sess.run(join), 1)

    @parameterized.parameters(([[2, 0], [0, 4]], [2, 4]), ([[2, 0], [4, 0]], [3, 0]))
    @testing.multiprocess()
    def test_adasum_adds_orthogonal_updates_and_averages_parallel_ones(self, slopes, wanted):
        weights = tf.Variable([0.0, 0.0])
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0), op=hvd.Adasum)
        train_op = optimizer.minimize(-tf.reduce_sum(weights * slopes[hvd.rank()]))
        with tf.Session() as sess:
            sess.run(tf.global_variables_initializer())
            for step in (1, 2):
                sess.run(train_op)
                self.assertClose(sess.run(weights) / step, wanted)

    @parameterized.parameters(1, 2)
    @unittest.skipIf(compat.VERSION > (2, 15), "Keras 3 has no graph mode")
    @testing.multiprocess()
    def test_keras_in_graph_mode(self, passes):
        x, y = (np.random.RandomState(n).normal(size=(8, n)) for n in (3, 2))

        def fit(wrap, rows, batch_size, callbacks):
            tf.keras.backend.clear_session()
            layer = tf.keras.layers.Dense(2, kernel_initializer="ones", input_shape=[3])
            model = tf.keras.Sequential([layer])
            optimizers = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)
            model.compile(wrap(optimizers.SGD(0.1, momentum=0.5)), "mse")
            history = model.fit(x[rows], y[rows], batch_size, 3, 0, callbacks).history
            return model.get_weights()[0], history["loss"]

        def distribute(optimizer):
            options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
            wrapped = hvd.keras.DistributedOptimizer(optimizer, **options)
            return wrapped.from_config(wrapped.get_config())  # A copy keeps the options.

        wanted = fit(lambda optimizer: optimizer, slice(None), 8, [])
        callbacks = hvd.keras.callbacks
        both = [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()]
        found = fit(distribute, slice(hvd.rank(), None, 2), 4 // passes, both)
        for pair in zip(found, wanted):
            self.assertClose(*pair)

    @unittest.skipIf(compat.VERSION > (2, 15), "Keras 3 has no graph mode")
    @testing.multiprocess()
    def test_only_the_chief_loads_a_keras_model(self):
        x, y = (np.random.RandomState(hvd.rank()).normal(size=(4, n)) for n in (3, 2))
        path = self.create_tempfile("model.h5").full_path

        def build():
            model = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=[3])])
            optimizer = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers).SGD(0.1, 0.5)
            model.compile(hvd.keras.DistributedOptimizer(optimizer), "mse")
            return model

        tf.keras.backend.clear_session()
        saved = build()
        saved.train_on_batch(x, y)
        saved.save(path)
        tf.keras.backend.clear_session()
        model = build() if hvd.rank() else hvd.keras.load_model(path)
        model.fit(x, y, 2, 1, 0, [hvd.keras.callbacks.BroadcastGlobalVariablesCallback(0)])
        self.assertEqual(model.optimizer.get_weights()[0], 3)
        self.assertSameEverywhere(model.get_weights()[0])

    @unittest.skipIf(compat.VERSION > (2, 15), "Keras 3 has no graph mode")
    @testing.multiprocess()
    def test_two_accumulations_on_one_keras_optimizer(self):
        made = [tf.Variable(0.0, use_resource=True) for _ in range(2)]
        x, sgd = (
            tf.placeholder(tf.float32, []),
            getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers).SGD,
        )
        optimizer = hvd.keras.DistributedOptimizer(
            sgd(1.0), backward_passes_per_step=2, average_aggregated_gradients=True
        )
        gradients = [optimizer.get_gradients(w * x, [w]) for w in made]
        steps = [optimizer.apply_gradients(zip(g, [w])) for g, w in zip(gradients, made)]
        with tf.Session() as sess:
            sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            for number in range(8):
                sess.run(steps, {x: number + hvd.rank()})
            self.assertEqual(sess.run(made), [-16, -16])

    def test_a_schedule_reads_and_writes_an_eager_rate(self):
        with support.eager_mode():
            rate = tf.Variable(1.0, use_resource=True)
            callback, logs = hvd.keras.callbacks.LearningRateScheduleCallback(1.0, 0.5), {}
            callback.set_model(mock.Mock(optimizer=mock.Mock([], learning_rate=rate, lr=rate)))
            callback.on_epoch_begin(1)
            callback.on_batch_begin(0)
            callback.on_epoch_end(1, logs)
            self.assertEqual([rate.numpy(), logs["lr"]], [0.5, 0.5])

    def test_keras_cannot_accumulate_without_apply_gradients(self):
        old = mock.Mock(["get_config", "get_updates"])
        with self.assertRaisesRegex(ValueError, "needs an optimizer with apply_gradients"):
            hvd.keras.DistributedOptimizer(old, backward_passes_per_step=2)

    @support.slow
    def test_horovodruns_command_line_and_timeline(self):
        folder = Path(self.create_tempdir())
        script = folder / "train.py"
        script.write_text("import horovod.tensorflow as hvd; hvd.init(); hvd.allgather_object(1)")
        run = support.python(
            "-m", "graphsync", "run", "--as-horovod", "-np", 2, "-H", "localhost:2"
        )
        tuning = [
            "--fusion-threshold-mb",
            32,
            "--autotune",
            "--mpi-args=-bind-to none --map-by slot",
            "--autotune",
        ]
        command = [*run, *tuning, "--timeline-filename", folder / "flag.json", "python", script]
        output = support.run(command).succeeded()
        self.assertEqual(output.count("ignoring --fusion-threshold-mb, --autotune, which"), 1)
        env = {"HOROVOD_TIMELINE": str(folder / "variable.json")}
        support.run([*run, "python", script], env=env).succeeded()
        for name in ("flag.json", "variable.json"):
            self.assertIn("allgather", (folder / name).read_text())

    @testing.multiprocess()
    def test_it_can_start_again_with_fewer_ranks(self):
        gs.shutdown()
        api.forget()
        hvd.init()
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        hvd.init([rank])
        self.assertEqual(hvd.size(), 1)


if __name__ == "__main__":
    testing.main()
