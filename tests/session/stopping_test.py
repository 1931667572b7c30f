"""Jobs that are told to stop, and the folders that they resume from."""

import json
import os
import re
import shutil
import signal
import unittest
from pathlib import Path
from unittest import mock

import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.transport import segment


class SignalTest(support.TestCase):
    def stop(self, style, number, worker=None, flags=("-n", 2)):
        self.folder = Path(self.create_tempdir())
        words = ["-m", "graphsync", "run", *flags, support.PROGRAMS / "stoppable.py", style]
        env = {"GRAPHSYNC_TIMELINE": str(self.folder / "timeline.json")}
        with support.Process(support.python(*words, self.folder), env) as job:
            pids = dict(re.findall(r"pid of (\d): (\d+)\.", job.wait_for("pid of", 2)))
            os.kill(job.popen.pid if worker is None else int(pids[str(worker)]), number)
            job.wait(90)
        self.assertEmpty(list(filter(support.is_running, pids.values())))
        self.assertNotRegex(job.output, "uneven|Traceback")
        self.step = tf.train.load_variable(str(self.folder), "global_step")
        self.assertEqual(tf.train.load_variable(str(self.folder), "w"), -self.step)
        return job

    @parameterized.parameters(
        ("session", signal.SIGTERM, None),
        ("never_asks", signal.SIGUSR1, None),
        ("stand_in", signal.SIGTERM, 1),
        ("estimator", signal.SIGTERM, None),
    )
    @support.slow
    def test_the_chief_saves_and_the_status_is_the_signals(self, style, number, worker):
        if style == "estimator" and not support.has_estimator():
            self.skipTest("this TensorFlow has no Estimator")
        job = self.stop(style, number, worker)
        self.assertEqual(job.status, 128 + number, job.output)
        self.assertRegex(job.output, rf"stopped before its end, as worker \d got {number.name}")
        self.assertNotIn("trained", job.output)
        self.assertBetween(self.step, 20, 299)
        timeline = json.loads((self.folder / "timeline.json").read_text())
        self.assertGreater(len(timeline["traceEvents"]), self.step)
        (events,) = self.folder.glob("events.*")
        self.assertEqual(max(e.step for e in tf.train.summary_iterator(str(events))), self.step)

    @support.slow
    def test_a_job_that_loses_one_worker_to_a_signal_is_restarted(self):
        flags = ["-n", 3, "--num-ps", 1, "--max-restarts", 1]
        output = self.stop("session", signal.SIGTERM, 1, flags).succeeded()
        self.assertRegex(output, "(?s)worker 1 got SIGTERM.*restart 1 of 1.*trained")
        self.assertEqual(self.step, 300)

    def test_shared_memory_never_has_a_name(self):
        with segment.create(100) as file:
            self.assertEqual(os.fstat(file.fileno()).st_nlink, 0)
            path, device, inode = segment.locate(file)
            self.assertLen(segment.attach(path, device, inode), 100)
            self.assertRaises(OSError, segment.attach, path, device, inode + 1)


def count_steps(folder, steps):
    """Returns the step that it has started from."""
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        train_op = step.assign_add(1)
        with gs.MonitoredTrainingSession(checkpoint_dir=folder, save_checkpoint_steps=5) as sess:
            return min(sess.run(train_op) for _ in range(steps)) - 1


class FolderTest(support.TestCase):
    def copy(self, name="copy"):
        base = Path(self.create_tempdir())
        count_steps(base / "first", 10)
        return Path(shutil.copytree(base / "first", base / name))

    @testing.multiprocess(1)
    def test_a_lost_index_is_refused_with_a_line_that_mends_it(self):
        folder = self.copy()
        (folder / "checkpoint").unlink()
        with self.assertRaisesRegex(gs.SetupError, "would overwrite") as caught:
            count_steps(folder, 1)
        (folder / "checkpoint").write_text(str(caught.exception).splitlines()[1])
        self.assertEqual(count_steps(folder, 1), 10)

    @testing.multiprocess(1)
    def test_another_folder_is_never_read_or_tidied(self):
        folder = self.copy()
        before = sorted((folder.parent / "first").iterdir())
        for path in folder.glob("model.ckpt-0.*"):
            path.unlink()
        index = (folder / "checkpoint").read_text()
        self.assertEqual(count_steps(folder, 30), 10)
        self.assertEqual(sorted((folder.parent / "first").iterdir()), before)
        (folder / "checkpoint").write_text(index)
        self.assertRaisesRegex(gs.SetupError, "not in that folder", count_steps, folder, 1)

    @testing.multiprocess(1)
    def test_brackets_are_named(self):
        self.assertRaisesRegex(gs.SetupError, "brackets", count_steps, self.copy("lr[0.1]"), 1)


def model(features, mode):
    loss = tf.square(tf.get_variable("w", initializer=0.0) - features)
    optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
    step = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


@unittest.skipUnless(support.has_estimator(), "this TensorFlow has no Estimator")
class EstimatorTest(support.TestCase):
    def train(self, folder):
        config = tf.estimator.RunConfig(save_checkpoints_steps=5)
        estimator = tf.estimator.Estimator(model, str(folder), config)
        estimator.train(lambda: tf.constant(1.0 + 2 * gs.rank()), [gs.InitBarrierHook()], None, 10)
        self.assertClose(estimator.get_variable_value("w"), 2 * (1 - 0.8**10))

    @testing.multiprocess()
    def test_a_worker_whose_folder_is_ahead_follows_the_chief(self):
        folder = Path(self.shared_dir, str(gs.rank()))
        self.train(folder)
        if gs.is_chief():
            (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-5"\n')
        self.train(folder)

    @testing.multiprocess(mpi=False)
    def test_one_folder_serves_all_and_only_the_chief_writes(self):
        save = self.enter_context(
            mock.patch.object(
                tf.train.Saver, "save", autospec=True, side_effect=tf.train.Saver.save
            )
        )
        self.train(self.shared_dir)
        self.assertEqual(save.called, gs.is_chief())

    @support.slow
    def test_the_example(self):
        folder = Path(self.create_tempdir())
        command = support.mpirun(2, support.ROOT / "examples" / "estimator.py", folder)
        self.assertIn("loss: 0.000", support.run(command).succeeded())
        self.assertLen(list(folder.glob("export/*/saved_model.pb")), 1)
        self.assertLen(list(folder.glob("events.*")), 1)

    @parameterized.parameters("alone", "mpirun")
    @support.slow
    def test_train_and_evaluate_with_a_ps_and_an_evaluator(self, launcher):
        folder = self.create_tempdir().full_path
        command = support.python(support.PROGRAMS / "train_and_evaluate.py", folder)
        with support.free_addresses(3) as addresses:
            cluster = {job: [a] for job, a in zip(["chief", "worker", "ps"], addresses)}
            configs = [
                json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}})
                for job in ["ps", "evaluator", "worker", "chief"]
            ]
            commands = [["env", f"TF_CONFIG={config}", *command] for config in configs]
            if launcher == "mpirun":
                rest = [word for each in commands[1:] for word in [":", "-n", 1, *each]]
                commands = [support.mpirun(1)[:-1] + commands[0] + rest]
            tasks = [self.enter_context(support.Process(each)) for each in commands]
            output = "".join(task.wait().succeeded() for task in tasks)
        self.assertClose(float(re.search("evaluated w: (.*)", output)[1]), 2 * (1 - 0.8**10))


if __name__ == "__main__":
    testing.main()
