"""Jobs that are launched again, in real processes."""

import os
import re
import signal
import unittest
from pathlib import Path

import elastic_jobs
import namespaces
import support
from absl.testing import parameterized
from elastic_jobs import Job, commits_of, daemons_among

from graphsync import testing

RUN = support.python("-m", "graphsync", "run")
AUTO = """
import os, sys
import tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
x, step = tf.placeholder(tf.float32, [None, 2]), tf.train.get_or_create_global_step()
train = tf.train.AdamOptimizer().minimize(tf.reduce_mean(x @ tf.Variable(tf.ones([2, 2]))), step)
with tf.train.MonitoredTrainingSession(checkpoint_dir=sys.argv[1], save_checkpoint_steps=3) as sess:
    start = sess.run(step)
    print("from", start, flush=True)
    for number in range(start, 6):
        if (start, number) == (0, 4):
            os.kill(os.getpid(), 9)
        sess.run(train, {x: [[1, 2]] * 4})
"""


class OneHostTest(support.TestCase):
    def test_a_session_is_killed_stopped_and_resized_with_no_edit(self):
        flags = ["--min-workers", 1, "--max-workers", 3]
        job = self.enter_context(Job("sharded", *flags, steps=1200, listed=["localhost:2"]))
        workers = job.next_launch(2, steps=80)
        os.kill(workers[0].pid, signal.SIGKILL)
        workers = job.next_launch(2)
        self.assertGreater(workers[0].step, 0)
        self.assertIn("worker 0 was killed by SIGKILL", job.told)

        done = len(job.steps)
        # As when a host shuts down: the worker gets it directly, and from its wrapper too.
        for pid in elastic_jobs.tasks_among(support.descendants(job.process.popen.pid)):
            os.kill(pid, signal.SIGTERM)
        job.next_launch(2)
        job.list(["localhost slots=8"])
        job.next_launch(3)
        self.assertEqual({b - a for a, b in zip(job.steps[done:], job.steps[done + 1 :])}, {1})

        for text, message in [
            ("echo 'no luck' >&2; exit 7", "has exited with 7: 'no luck'. Its last list stands"),
            ("echo '$(touch pwned) ;'", """line 1: write "host", "host:4" or"""),
        ]:
            job.discover_with(text)
            job.process.wait_for(message)
        job.train(5)
        self.assertLen(job.starts, 9)
        draws = sum(re.findall(r"draws: (\S+) (\S+)", job.process.output), ())
        self.assertLen(set(draws), 18)  # A fork must not repeat another's random numbers.

        everyone = support.descendants(job.process.popen.pid)
        self.assertIn(0o600, commits_of(daemons_among(everyone)))
        self.assertEqual(job.finish(), 1200)
        self.assertEqual(daemons_among(everyone), [])

    @support.slow
    def test_a_notice_loses_no_step_and_an_exception_ends_the_job_at_once(self):
        job = self.enter_context(Job("lazy state", "--min-np", 2, "--max-np", 2))
        os.kill(job.next_launch(2)[1].pid, signal.SIGTERM)
        job.next_launch(2)
        steps = job.steps
        self.assertEqual(steps, list(range(1, 1 + len(steps))))
        (job.folder / "raise").touch()
        self.assertEqual(job.process.wait(30).status, 1)
        self.assertRegex(
            job.told, r"(?s)Traceback.*take_step.*ValueError: the script's own mistake"
        )
        self.assertEqual(job.told.count("launching"), 2, job.told)

    @support.slow
    def test_so_does_one_before_init_and_a_crash_is_tried_a_few_times(self):
        script = self.create_tempfile("train.py", "import missing_module")
        job = support.run([*RUN, "--min-workers", 2, script.full_path], 60)
        self.assertEqual((job.status, job.output.count("launching")), (1, 1), job.output)
        self.assertIn("No module named 'missing_module'", job.output)
        script.write_text("import os; os.abort()")
        job = support.run([*RUN, "--min-workers", 1, "--cooldown-range", 0.1, 9, script.full_path])
        self.assertEqual(job.status, 134, job.output)
        self.assertRegex(job.output, r"(?s)left out for 0.1 s.*for 0.2 s.*giving up, as 4 launches")

    @support.slow
    def test_max_restarts_keeps_the_size_and_has_commits(self):
        job = self.enter_context(Job("hook", "-n", 2, "--max-restarts", 2, steps=500))
        os.kill(job.next_launch(2, steps=80)[1].pid, signal.SIGKILL)
        workers = job.next_launch(2)
        self.assertGreater(workers[0].step, 0)
        (job.folder / "raise").touch()
        job.process.wait_for("restart 2 of 2")
        (job.folder / "raise").unlink()
        self.assertEqual(job.finish(), 500)

    @support.slow
    def test_each_session_resumes_from_its_commit_or_a_newer_checkpoint(self):
        folder = Path(self.create_tempdir())
        program = [support.PROGRAMS / "elastic_sessions.py", folder]
        support.run([*RUN, "--min-workers", 2, "--log-dir", folder, *program]).succeeded()
        wanted = ["first 0 to 5", "second 0 to 7", "first 5 to 5", "second 6 to 10"]
        if support.has_estimator():
            wanted += ["estimator 0 to 3", "first 5 to 5", "second 10 to 10", "estimator 3 to 6"]
        output = (folder / "worker-0.log").read_text()
        self.assertEqual(re.findall(r"(?m)^steps: (.*)", output), wanted, output)

    @support.slow
    def test_under_auto_it_restarts_from_its_own_checkpoint(self):
        script = self.create_tempfile("train.py", AUTO).full_path
        flags = ["--min-workers", 2, "--auto", "--always-split"]
        output = support.run([*RUN, *flags, script, self.create_tempdir().full_path]).succeeded()
        self.assertEqual(re.findall(r"(?m)^from (\d)", output), ["0", "3"], output)

    @support.slow
    def test_it_waits_below_the_minimum_and_a_signal_to_the_launcher_ends_it(self):
        flags = ["--min-workers", 2, "--elastic-timeout", 5]
        job = self.enter_context(Job("state", *flags, listed=["localhost"]))
        job.process.wait_for("waiting for hosts, for up to")
        job.list(["localhost:2"])
        job.next_launch(2)
        job.list(["localhost:1"])
        self.assertEqual(job.process.wait(60).status, 1)
        self.assertIn("(--elastic-timeout): there are slots for 1 of the 2 processes", job.told)

        job = self.enter_context(Job("state", "--min-workers", 2))
        os.kill(job.next_launch(2)[0].pid, signal.SIGKILL)
        job.next_launch(2)
        job.process.popen.terminate()
        self.assertEqual(job.process.wait(30).status, 143)
        self.assertIn("training has stopped before its end", job.told)
        self.assertLen(job.starts, 4)


@support.slow
class FrameworksTest(support.TestCase):
    @parameterized.parameters("horovod_session", "horovod_keras", "keras")
    def test_a_script_is_killed_and_grows(self, how):
        """The script compares itself with one process."""
        folder = Path(self.create_tempdir())
        script = folder / "hosts"
        script.write_text(f"cat '{folder}/listed'")
        script.chmod(0o700)
        (folder / "listed").write_text("localhost:1")
        flags = ["-np", 1, "--max-np", 2, "--host-discovery-script", script, "--as-horovod"]
        command = [*RUN, *flags, "python", support.PROGRAMS / "elastic_frameworks.py", how, folder]
        output = support.run(command, 240, env={"TF_USE_LEGACY_KERAS": "0"}).succeeded()
        self.assertEqual(output.count("as one process"), 2, output)
        self.assertEqual(re.findall(r"launching (\d)", output), ["1", "2", "2"], output)


@support.slow
@unittest.skipUnless(namespaces.available(), namespaces.REQUIREMENT)
class HostsTest(support.TestCase):
    def test_hosts_go_and_come_and_the_commit_outlives_them_all(self):
        hosts = self.enter_context(namespaces.Hosts(4))
        _, first, second, third = hosts.addresses
        job = self.enter_context(Job("state", hosts=hosts, listed=[first, second, "10.77.0.99"]))
        job.next_launch(2)
        self.assertIn("cannot reach 10.77.0.99", job.told)
        for number in (1, 2):
            self.assertNotEmpty(commits_of(daemons_among(hosts.processes(number))))

        job.list([second])
        job.kill_host(1)  # The chief's.
        self.assertGreaterEqual(job.next_launch(1)[0].step, 4)
        job.list(["unauthorized"])
        job.process.wait_for("no host that the discovery script lists can be reached")
        job.list([third])  # The only host that has the commit has to hand it on.
        job.process.wait_for(f"launching 1 process on {third}")
        job.wait_until(lambda: not hosts.processes(2))
        job.train(5)
        job.finish()
        self.assertLessEqual(len(job.steps) - len(set(job.steps)), 1, job.told)
        self.assertEqual([daemons_among(hosts.processes(n)) for n in range(4)], [[]] * 4)

    @support.exhaustive
    def test_a_host_is_cut_off(self):
        hosts = self.enter_context(namespaces.Hosts(3))
        flags = ["--min-workers", 1, "-H", ",".join(hosts.addresses[1:])]
        job = self.enter_context(Job("monitored", *flags, hosts=hosts))
        job.next_launch(2, steps=80)
        hosts.cut(1)
        self.assertGreater(job.next_launch(1)[0].step, 0)
        self.assertIn("it has not answered for 10 s", job.told)
        job.finish()

    def test_kills_at_random(self):
        counts = elastic_jobs.kill_at_random(8, seed=1)
        self.assertGreater(counts["launches"], 3, counts)
        self.assertLessEqual(counts["steps repeated"], counts["launches"], counts)


if __name__ == "__main__":
    testing.main()
