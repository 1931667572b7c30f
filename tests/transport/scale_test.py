"""What a job costs each rank as it grows, and how a large one ends."""

import json
import math
import os
import re
import signal
import time
import unittest
from unittest import mock

import namespaces
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.cluster.mpirun import find_mpirun
from graphsync.engine.request import Request
from graphsync.ops.lowering import native, waiting
from graphsync.runtime import api
from graphsync.testing import multiprocess


@unittest.skipUnless(find_mpirun().vendor == "Open MPI", "only Open MPI counts its messages")
class CountsTest(support.TestCase):
    def check(self, ranks, *words):
        command = support.mpirun(ranks, support.PROGRAMS / "count_messages.py", *words)
        output = support.run(command, 400, env={"OMPI_MCA_mpi_yield_when_idle": "1"}).succeeded()
        counts = json.loads(re.search("COUNTS (.*)", output)[1])
        self.assertBetween(counts["peers after init"], 1, 3 * math.log2(ranks))
        for path in ("engine", "native"):
            self.assertBetween(counts[f"{path}, 16 bytes"][0], 1, 2 * math.log2(ranks) + 1)
            self.assertBetween(counts[f"{path}, 4 MB"][0], 1, 3 * ranks)
            self.assertBetween(counts[f"{path}, 4 MB"][1] / (4 << 20), 1, 2.1)

    def test_eight_ranks(self):
        self.check(8)

    @support.slow
    @parameterized.parameters((4, "tensorflow"), (16,), (64,))
    def test_other_sizes(self, ranks, *words):
        self.check(ranks, *words)


class SteadyStepTest(support.TestCase):
    @parameterized.parameters("shm", "mpi")
    def test_dense_and_sparse_gradients_need_no_python(self, backend):
        multiprocess(3, backend=backend)(SteadyStepTest.train_without_python)(self)

    def train_without_python(self):
        table, scale = tf.Variable(tf.zeros([5, 2])), tf.Variable(tf.zeros([300000]))
        loss = tf.reduce_sum(tf.gather(table, [0, 0, gs.rank() + 1])) + tf.reduce_sum(scale)
        train = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(3.0)).minimize(loss)
        post = self.enter_context(
            mock.patch.object(Request, "signature", autospec=True, side_effect=Request.signature)
        )
        with gs.Session() as sess:
            gs.initialize(sess)
            for step in range(1, 200):
                post.reset_mock()
                sess.run(train)
                if not any(gs.allgather_object(post.called)) and step > 4:
                    break
            else:
                self.fail("every step went through the engine")
            self.assertClose(sess.run(table)[:, 0] / -step, [6, 1, 1, 1, 0])

    @multiprocess(3, backend="mpi")
    def test_a_request_is_described_once(self):
        train = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
        with mock.patch.object(native, "is_open", return_value=False):
            train = train.minimize(tf.Variable(1.0) * 2)
        described = self.enter_context(
            mock.patch.object(Request, "describe", autospec=True, side_effect=Request.describe)
        )
        with gs.Session() as sess:
            gs.initialize(sess)
            for step in range(30):
                if step == 17:  # Between two checks for drift.
                    described.reset_mock()
                sess.run(train)
                self.assertEqual(gs.allreduce(step + gs.rank(), "sum"), 3 * step + 3)
        described.assert_not_called()

    @multiprocess(backend="mpi")
    def test_more_requests_than_there_are_numbers(self):
        for length in [*range(1100), *range(1100)]:
            self.assertEqual(gs.allreduce(length, "sum", name=str(length)), 2 * length)

    @parameterized.parameters("shm", "mpi")
    def test_late_ops_share_their_threads(self, backend):
        multiprocess(backend=backend)(SteadyStepTest.wait_with_many_ops)(self)

    def wait_with_many_ops(self):
        fed, graph = tf.placeholder(tf.int32, []), tf.get_default_graph()
        ints = [gs.allreduce(fed + i, "sum") for i in range(100)]
        before = len(graph.get_operations())
        floats = [gs.allreduce(tf.cast(total, tf.float32), "sum") for total in ints]
        self.assertLessEqual(len(graph.get_operations()) - before, 100 * 6 + 10)
        with tf.Session(config=support.threads(1)) as sess:
            threads, left_over = support.thread_count(), set(waiting._ended)
            for late in (0, 1):
                time.sleep(0.5 * (gs.rank() == late))
                self.assertEqual(sess.run(floats, {fed: 1}), [4 * (1 + i) for i in range(100)])
            self.assertLess(support.thread_count(), threads + 20)
        self.assertEmpty(set(waiting._ended) - left_over)

    @support.slow
    @multiprocess(3, mpi=False)
    def test_without_mpi_a_task_talks_to_one_other(self):
        gs.barrier()
        others = api.current().mailbox.contacts - {api.current().layout.me}
        self.assertLen(others, 2 if gs.is_chief() else 1)
        gs.barrier()


@support.slow
class FaultsTest(support.TestCase):
    @unittest.skipUnless(namespaces.available(), namespaces.REQUIREMENT)
    @parameterized.parameters("kill", "freeze", "cut")
    def test_on_eight_hosts_the_job_ends_and_names_the_host(self, fault):
        hosts = self.enter_context(namespaces.Hosts(8))
        slots = ",".join(f"{a}:{1 + (n in (2, 5))}" for n, a in enumerate(hosts.addresses))
        command = support.python("-m", "graphsync", "run", "-H", slots)
        command += [support.PROGRAMS / "many_hosts.py"]
        process = self.enter_context(support.Process(hosts.on(0) + command, hosts.mpi_environment))
        output = process.wait_for("trains in process", count=10)
        pids = {int(r): int(p) for r, p in re.findall(r"rank (\d) trains in process (\d+)", output)}
        if fault == "cut":
            hosts.cut(5)
        else:
            os.kill(pids[7], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        output = process.wait(40).output  # The job's timeout is 6 s.
        self.assertNotEqual(process.status, 0)
        self.assertRegex(
            output,
            {
                "kill": "worker 7 was killed by SIGKILL on host5",
                "freeze": r"gave up after 6 s.* worker 7 \(on host5\)",
                "cut": r"gave up after 6 s.* workers 6, 7 \(on host5\)",
            }[fault],
        )
        deadline = time.monotonic() + 30
        while any(map(support.is_running, pids.values())) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.assertEmpty(list(filter(support.is_running, pids.values())))

    def test_a_job_resumes_whole_after_random_kills(self):
        command = support.python(
            support.PROGRAMS / "random_kills.py", self.create_tempdir().full_path, 8
        )
        self.assertRegex(support.run(command, 300).succeeded(), "8 kills, [1-8] in the middle")


if __name__ == "__main__":
    testing.main()
