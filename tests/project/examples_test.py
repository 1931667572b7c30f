"""The examples, run as their docstrings say."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from pathlib import Path

import support
import tensorflow.compat.v1 as tf

from graphsync import testing

EXAMPLES = support.ROOT / "examples"
TRAIN = EXAMPLES / "train.py"


def accuracy(output):
    return float(re.search(r"test accuracy: (\d\.\d{4})\n$", output)[1])


def free_port_range(count):
    """Below the range from which the system hands out ports."""
    for first in range(20000 + os.getpid() % 1000 * count, 32000, count):
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("", port))
            return first


class TrainTest(support.TestCase):
    def test_two_ranks(self):
        output = support.run(support.mpirun(2, TRAIN, "--steps=100")).succeeded()
        self.assertGreater(accuracy(output), 0.8)

    @support.slow
    def test_four_ranks_with_no_flags(self):
        output = support.run(support.mpirun(4, TRAIN), 240).succeeded()
        self.assertRegex(output, r"(?s)4 worker\(s\), gradients by shm.*step +100 .* images/s")
        self.assertGreaterEqual(accuracy(output), 0.93)

    @support.slow
    def test_a_checkpoint_goes_from_mode_to_mode(self):
        relay, unbroken = self.create_tempdir().full_path, self.create_tempdir().full_path

        def train(ranks, steps, *flags, folder=relay):
            words = [TRAIN, f"--checkpoint_dir={folder}", f"--steps={steps}", *flags]
            return support.run(
                support.mpirun(ranks, *words) if ranks else support.python(*words)
            ).succeeded()

        train(0, 6, folder=unbroken)
        train(3, 3)  # The batch does not divide by three.
        self.assertIn("resuming at step 3", train(3, 6, "--num_ps=1"))
        self.assertEqual(tf.train.list_variables(relay), tf.train.list_variables(unbroken))
        for name, _ in tf.train.list_variables(unbroken):
            self.assertClose(
                tf.train.load_variable(relay, name), tf.train.load_variable(unbroken, name), 2e-4
            )
        self.assertIn(
            "asynchronous, 4000 images, resuming at step 6", train(3, 30, "--num_ps=1", "--async")
        )
        self.assertGreater(accuracy(train(2, 30)), 0.7)  # It is at the last step already.

    @support.slow
    def test_a_kill_during_a_save_leaves_the_last_checkpoint_good(self):
        folder = Path(self.create_tempdir())
        command = support.python(TRAIN, f"--checkpoint_dir={folder}", "--checkpoint_steps=1")
        with support.Process(command) as process:
            process.wait_for("worker(s)")
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline:
                process.popen.send_signal(signal.SIGSTOP)
                os.waitpid(process.popen.pid, os.WUNTRACED)
                if list(folder.glob("*_temp*")) and len(list(folder.glob("*.index"))) > 1:
                    break
                process.popen.send_signal(signal.SIGCONT)
                time.sleep(0.003)
        self.assertNotEmpty(list(folder.glob("*_temp*")))
        self.assertIn("resuming at step", support.run([*command, "--steps=0"]).succeeded())


class UsersTest(support.TestCase):
    @support.slow
    def test_lock_step(self):
        output = support.run(
            support.python(EXAMPLES / "lock_step.py", free_port_range(5))
        ).succeeded()
        self.assertCountEqual(
            re.findall(r"step \d: .*", output),
            [f"step {s}: worker {w} sees {4 * s + 4}" for s in range(3) for w in range(4)],
        )

    @support.slow
    def test_learner_and_actors(self):
        output = support.run(support.mpirun(2, EXAMPLES / "learner_and_actors.py")).succeeded()
        self.assertIn("actor 1 at version 30 predicts 3.00", output)

    @support.slow
    def test_counter_and_queue(self):
        output = support.run(support.mpirun(3, EXAMPLES / "counter_and_queue.py")).succeeded()
        self.assertIn("6 episodes, with rewards [0, 1, 2, 10, 11, 12]", output)

    @support.slow
    def test_uneven_text(self):
        output = support.run(support.mpirun(3, EXAMPLES / "uneven_text.py")).succeeded()
        self.assertCountEqual(re.findall(r"(\d+) batches", output), ["20", "35", "50"])
        self.assertLess(float(re.search(r"by at most (\S+)", output)[1]), 1e-4)

    @support.slow
    def test_elastic(self):
        words = ["run", "--max-workers", 2, EXAMPLES / "elastic.py", "--epochs=8"]
        output = support.run(support.python("-m", "graphsync", *words)).succeeded()
        self.assertIn("epoch 8 on 2 worker(s)", output)
        self.assertGreater(accuracy(output), 0.85)

    @support.slow
    def test_single_process_under_auto(self):
        script = EXAMPLES / "single_process.py"
        self.assertNotRegex(script.read_text(), "(?m)^(import|from) graphsync")
        command = support.python("-m", "graphsync", "run", "-n", 2, "--auto", "--always-split")
        outputs = [
            support.run([*start, script, "--steps=30"]).succeeded()
            for start in (command, support.python())
        ]
        ours, theirs = (re.findall(r"test loss: (.*), accuracy: (.*)", each) for each in outputs)
        self.assertClose(list(map(float, *ours)), list(map(float, *theirs)), 1e-3)
        self.assertGreater(float(ours[0][1]), 0.7)
        self.assertIn("30 of 30 runs were split", outputs[0])

    @support.slow
    def test_tf_config_mnist(self):
        with support.free_addresses(3) as addresses, contextlib.ExitStack() as running:
            cluster, tasks = {"worker": addresses[:1], "ps": addresses[1:]}, []
            for kind, index in [("worker", 0), ("ps", 0), ("ps", 1)]:
                env = {
                    "TF_CONFIG": json.dumps(
                        {"cluster": cluster, "task": {"type": kind, "index": index}}
                    )
                }
                command = support.python(EXAMPLES / "tf_config_mnist.py")
                tasks.append(running.enter_context(support.Process(command, env)))
            output, *_ = [task.wait().succeeded() for task in tasks]
        self.assertRegex(output, r"ps/replica:0/task:1 +1 +15,680")
        self.assertGreater(float(re.search(r"accuracy: (\S+)", output)[1]), 0.85)


if __name__ == "__main__":
    testing.main()
