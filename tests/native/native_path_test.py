"""The native path: allreduces that run as C ops, and their fallback through Python."""

import ctypes
import sys
import time
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import compat, testing
from graphsync.cluster import host
from graphsync.native import kernels, loader, path
from graphsync.ops.lowering import native
from graphsync.runtime import api
from graphsync.testing import multiprocess
from graphsync.util.log import logger


def count_fallbacks(case):
    spy = mock.patch.object(native, "Fallback", side_effect=native.Fallback)
    return case.enter_context(spy)


class NativePathTest(support.TestCase):
    @parameterized.parameters(1, 4)
    @multiprocess()
    def test_workers_in_step_sum_many_ops_without_python(self, threads):
        fed = tf.placeholder(tf.float32, [])
        totals = [gs.allreduce(tf.fill([100], fed + i), "sum") for i in range(30)]
        fallbacks = count_fallbacks(self)
        with tf.Session(config=support.threads(threads)) as sess:
            for step in range(100):
                fallbacks.reset_mock()
                results = sess.run(totals, {fed: step + gs.rank()})
                self.assertSame(np.array(results)[:, 0], 2 * (step + np.arange(30)) + 1)
                if not any(gs.allgather_object(fallbacks.called)):
                    break
            else:
                self.fail("every step took a fallback")

    @multiprocess()
    def test_without_grappler(self):
        weight = tf.Variable(1.0)
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0), "sum")
        train = optimizer.minimize(weight * (gs.rank() + 1))
        config = support.threads(1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.Session(config=config) as sess:
            gs.initialize(sess)
            for step in range(10):
                time.sleep(0.05 * (step == gs.rank()))
                sess.run(train)
            self.assertEqual(sess.run(weight), -29)

    @multiprocess(workers=3)
    def test_a_fallback_gives_the_same_bits(self):
        random = np.random.RandomState(gs.rank())
        dtypes = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
        sources = [tf.constant(random.randn(*s)) for s in [(), (0, 2), (3, 5), (200001,)]]
        means = gs.allreduce([tf.cast(source, dtype) for source in sources for dtype in dtypes])
        fallbacks, outcomes = count_fallbacks(self), {}
        with tf.Session() as sess:
            for step in range(100):
                fallbacks.reset_mock()
                time.sleep(0.1 * (step == gs.rank()))
                results = [np.asarray(result).tobytes() for result in sess.run(means)]
                self.assertEqual(outcomes.setdefault(fallbacks.called, results), results)
                if len(outcomes) == 2 and step >= gs.size():
                    break
        self.assertEqual(outcomes[True], outcomes[False])

    @multiprocess()
    def test_more_ops_than_a_round_takes(self):
        fed, given = tf.placeholder(tf.float32, []), tf.placeholder(tf.int64, [])
        step_id = tf.constant(time.time(), tf.float64)
        (handle,) = kernels.call("post", [given, step_id, fed], [tf.int64])
        late = kernels.call("wait", [given], [tf.int64, tf.bool])
        total = kernels.call("collect", [given], [tf.float32])
        graph, zero = ctypes.pointer(path.GraphRecord()), ctypes.pointer(ctypes.c_int64())
        with tf.Session() as sess:
            handles = {}
            for i in np.random.RandomState(gs.rank()).permutation(2500).tolist():
                record = path.OpRecord(graph, place=i, updates=zero)
                opened = api.current().group.native_path.open_record(sess, record, "", "allreduce")
                handles[i] = sess.run(handle, {given: opened, fed: i})
            gs.barrier()
            summed = [i for i in range(2500) if sess.run(late, {given: handles[i]})[0] < 0]
            self.assertGreater(len(summed), 2046)
            for i in summed:
                self.assertEqual(sess.run(total, {given: -handles[i]}), [2 * i])

    @multiprocess()
    def test_runs_that_never_collect_do_not_pile_up(self):
        total = gs.allreduce(tf.random_uniform([1 << 18]))
        with tf.Session() as sess:
            sess.run(total)
            before = support.resident_mb()
            for _ in range(200):
                sess.run("graphsync_allreduce/post:0")
            self.assertLess(support.resident_mb(), before + 50)
            self.assertSameEverywhere(sess.run(total))

    @multiprocess(job_timeout_secs=1)
    def test_a_worker_that_freezes_in_the_middle_of_a_sum(self):
        total = gs.allreduce(tf.ones([10]))
        api.current().group.native_path._path.group.progress_offset += (
            64 * gs.rank()
        )  # Its steps go unseen.
        with gs.Session() as sess, self.assertRaisesRegex(gs.Error, "may be frozen"):
            for _ in range(100):  # Until one takes no fallback.
                self.assertSame(sess.run(total), np.ones(10))

    @multiprocess()
    def test_another_workers_graph_does_not_run(self):
        total = gs.allreduce(tf.ones([10]))
        theirs = gs.allgather_object(total.graph.as_graph_def().SerializeToString())[1 - gs.rank()]
        with tf.Graph().as_default(), tf.Session() as sess:
            tf.import_graph_def(tf.GraphDef.FromString(theirs), name="")
            with self.assertRaisesRegex(tf.errors.OpError, "only in the process that built it"):
                sess.run(total.name)

    @multiprocess()
    def test_workers_do_without_the_ops_if_one_must(self):
        with mock.patch.object(kernels, "obstacle", return_value=[None, "of this"][gs.rank()]):
            support.rejoin()
        self.assertIsNone(api.current().group.native_path)
        with tf.Session() as sess:
            self.assertEqual(sess.run(gs.allreduce(tf.constant(2.0 * gs.rank()))), 1)

    @multiprocess()
    def test_it_is_said_when_shared_memory_has_no_room_for_the_native_path(self):
        warning = self.enter_context(mock.patch.object(logger, "warning"))
        with mock.patch.object(path, "memory_bytes", return_value=-1):  # Refused, as if full.
            support.rejoin()
        self.assertEqual((gs.backend(), api.current().group.native_path), ("shm", None))
        self.assertEqual("slower way" in str(warning.call_args_list), gs.is_chief())

    @multiprocess(workers=3)
    def test_workers_cut_the_same_buckets_when_only_some_share_a_core(self):
        info = host.my_host_info()._replace(cpus=frozenset([gs.rank() // 2]))
        with mock.patch.object(host, "my_host_info", return_value=info):
            support.rejoin()
        means = gs.reduce_gradients([tf.fill([1 << 18], float(i + gs.rank())) for i in range(3)])
        with gs.Session() as sess:
            self.assertSame(np.array(sess.run(means))[:, -1], [1, 2, 3])


class TrialTest(support.TestCase):
    @support.slow
    def test_a_newer_tensorflow_gets_the_ops_only_after_a_trial(self):
        self.enter_context(mock.patch.object(compat, "VERSION", (9, 0)))
        register = self.enter_context(mock.patch.object(kernels, "_register"))
        obstacle, library = kernels.obstacle.__wrapped__, loader.find()[0]
        with mock.patch.object(sys, "executable", "false"):
            self.assertIn("fail their trial", obstacle(library))
        register.assert_not_called()
        self.assertIsNone(obstacle(library))


if __name__ == "__main__":
    testing.main()
