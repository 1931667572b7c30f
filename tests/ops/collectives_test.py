"""How collectives fit into graphs: identity, control flow, gradients, limits and leaks."""

import gc
import itertools
import threading
import time
import traceback
import weakref
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.runtime import api
from graphsync.testing import multiprocess
from graphsync.util import deadline


class GraphTest(support.TestCase):
    def use_control_flow_v2(self, wanted):
        if wanted:
            tf.enable_control_flow_v2()
            self.addCleanup(tf.disable_control_flow_v2)

    @multiprocess()
    def test_spare_ops_do_not_shift_identities(self):
        if gs.rank() == 1:
            tf.Variable(0.0)
            tf.py_func(lambda: 0, [], tf.int64)
            with tf.name_scope("graphsync_allreduce"), tf.Graph().as_default():
                tf.constant(0)
        weight = tf.Variable(1.0)
        [(gradient, _)] = gs.reduce_gradients([(tf.constant(gs.rank() * 2.0), weight)])
        with tf.Session() as sess:
            self.assertEqual(
                sess.run([gradient, gs.allreduce(tf.constant(4.0 * gs.rank()))]), [1, 2]
            )

    @multiprocess()
    def test_two_graphs_run_from_two_threads(self):
        results = {}

        def work(scale, sess, total):
            results[scale] = {sess.run(total) for _ in range(50)}

        jobs = []
        for scale in (1.0, 10.0):
            with tf.Graph().as_default():
                arguments = (scale, tf.Session(), gs.allreduce(tf.constant(scale), "sum"))
            jobs.append(threading.Thread(target=work, args=arguments))
        for thread in jobs[:: 1 - 2 * gs.rank()]:
            thread.start()
        for thread in jobs:
            thread.join()
        self.assertEqual(results, {1: {2}, 10: {20}})

    @parameterized.parameters(False, True)
    @multiprocess()
    def test_cond(self, v2):
        self.use_control_flow_v2(v2)
        flag, x = tf.placeholder(tf.bool, []), tf.constant(gs.rank() + 1.0)
        y = tf.cond(flag, lambda: gs.allreduce(x * x, "sum"), lambda: gs.allreduce(x, "mean"))
        (slope,) = tf.gradients(y, x)
        with tf.Session(config=support.threads(1)) as sess:
            self.assertEqual(sess.run([y, slope], {flag: True}), [5, 4 * (gs.rank() + 1)])
            time.sleep(0.05 * gs.rank())
            self.assertEqual(sess.run([y, slope], {flag: False}), [1.5, 1])

    @parameterized.parameters(False, True)
    @multiprocess()
    def test_overlapping_loop_iterations_are_kept_apart(self, v2):
        self.use_control_flow_v2(v2)

        def early_ones_last(i):
            time.sleep(0.004 * (8 - i) * gs.rank())
            return np.float32(i)

        def body(i, results):
            value = tf.py_func(early_ones_last, [i], tf.float32)
            return i + 1, results.write(i, tf.reshape(gs.allreduce(value, "sum"), []))

        _, results = tf.while_loop(lambda i, _: i < 8, body, [0, tf.TensorArray(tf.float32, 8)])
        with tf.Session(config=support.threads(8)) as sess:
            self.assertSame(sess.run(results.stack()), np.arange(8) * 2)

    @parameterized.parameters(False, True)
    @multiprocess()
    def test_gradient_through_a_loop(self, v2):
        self.use_control_flow_v2(v2)
        x = tf.constant(gs.rank() + 1.0)
        _, y = tf.while_loop(
            lambda i, _: i < 3, lambda i, y: (i + 1, gs.allreduce(y, "sum")), [0, x]
        )
        with tf.Session(config=support.threads(1)) as sess:
            self.assertEqual(sess.run([y, tf.gradients(y, x)[0]]), [12, 8])

    @multiprocess()
    def test_control_flow_after_a_late_disable_eager_execution(self):
        self.use_control_flow_v2(True)
        self.enter_context(support.eager_mode_disabled_late())
        w = tf.Variable(1.0, use_resource=True)
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0), op="sum")
        loop = tf.while_loop(lambda y: y < 9, lambda y: gs.allreduce(y, "sum"), [w * 3])
        pairs = optimizer.compute_gradients(tf.reduce_sum(loop))
        flag = tf.placeholder(tf.bool, [])
        train = tf.cond(flag, lambda: optimizer.apply_gradients(pairs), tf.no_op)

        @tf.function(autograph=False)
        def train_in_a_function():
            with tf.control_dependencies([optimizer.apply_gradients(pairs)]):
                return tf.constant(0)

        for op in (train, train_in_a_function()):
            with gs.Session() as sess:
                gs.initialize(sess)
                sess.run(op, {flag: True})
                self.assertEqual(sess.run(w), 1 - 2 * 12)

    @multiprocess()
    def test_gradients(self):
        r = gs.rank()
        x, rows = tf.constant([1.0, 2.0]), tf.ones([r + 1])
        outputs = [gs.allreduce(x, "sum"), gs.allreduce(x), gs.broadcast(x, 1)]
        slopes = [tf.gradients(y * (r + 1), x)[0][0] for y in outputs]
        (gathered,) = tf.gradients(gs.allgather(rows) * [1.0, 2.0, 3.0], rows)
        with tf.Session() as sess:
            self.assertEqual(sess.run(slopes), [3, 1.5, 3 * r])
            self.assertSame(sess.run(gathered), [[2], [4, 6]][r])

    @multiprocess()
    def test_eager_tensors_and_functions(self):
        with tf.Graph().as_default():
            gs.allreduce(tf.constant(1), "max")  # What it defines is used again below.
        with support.eager_mode():
            x = tf.Variable([gs.rank() + 1.0], use_resource=True)
            with tf.GradientTape() as tape:
                y = gs.allreduce(x * x, "sum")
            self.assertEqual([y.numpy(), tape.gradient(y, x).numpy()], [5, 4 * (gs.rank() + 1)])
            self.assertSame(gs.allgather(x).numpy(), [1, 2])
            traced = tf.function(lambda v: gs.allreduce(v, "max"), autograph=False)
            time.sleep(0.05 * gs.rank())
            self.assertEqual(traced(tf.constant(gs.rank())).numpy(), 1)
            squares = tf.function(lambda: gs.allreduce(x * x, "sum"), autograph=False)
            with tf.GradientTape() as tape:
                y = squares()
            self.assertEqual(tape.gradient(y, x).numpy(), 4 * (gs.rank() + 1))
            gs.broadcast_variables([x], root=1)
            self.assertEqual(x.numpy(), 2)

            def on_both_paths():
                return [gs.allreduce(x, "sum"), tf.size(gs.allgather(tf.constant(["text"])))]

            total, count = tf.function(on_both_paths, autograph=False)()
            self.assertEqual([total.numpy(), count.numpy()], [4, 2])
            gs.assert_in_sync(None, [x])

    @multiprocess()
    def test_a_tape_in_a_graph_or_a_function(self):
        def slopes():
            x = tf.constant([gs.rank() + 1.0] * 2)
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                results = [gs.allreduce(x * x, "sum"), gs.allgather(x), gs.reducescatter(x, "sum")]
                results += gs.reduce_gradients([3 * x], "sum")
            return tf.stack([tape.gradient(result, x)[0] for result in results])

        wanted = [4 * (gs.rank() + 1), 2, 1, 6]
        with tf.Session() as sess:
            self.assertSame(sess.run(slopes()), wanted)
        with support.eager_mode():
            self.assertSame(tf.function(slopes, autograph=False)().numpy(), wanted)

    @multiprocess()
    def test_autograph_leaves_our_code_alone(self):
        engine, callers = api.current().group.engine, []

        def spy(*message, offer=engine.transport.offer):
            callers.extend(frame.filename for frame in traceback.extract_stack())
            offer(*message)

        self.enter_context(mock.patch.object(engine.transport, "offer", spy))
        with support.eager_mode():

            @tf.function
            def total(value):
                return gs.allreduce(value, "sum")

            self.assertEqual(total(tf.constant(1)).numpy(), 2)
        self.assertNotEmpty(callers)
        self.assertEmpty([name for name in callers if "autograph" in name])

    @multiprocess()
    def test_a_result_that_is_kept_is_not_overwritten(self):
        fed = tf.placeholder(tf.float32, [50000])
        total = gs.allreduce(fed)
        keepers = [tf.Variable(tf.zeros([50000]), use_resource=kind) for kind in (False, True)]
        with tf.Session() as sess:
            first, _ = sess.run(
                [total, [v.assign(total).op for v in keepers]], {fed: np.ones(50000)}
            )
            for _ in range(5):
                sess.run(total, {fed: np.zeros(50000)})
            self.assertSame([first, *sess.run(keepers)], np.ones((3, 50000)))

    @multiprocess()
    def test_nothing_grows_on_a_finalized_graph(self):
        weight = tf.Variable(np.full(100000, gs.rank(), np.float32))
        ops = [gs.broadcast_variables(), gs.allreduce(weight)]
        tf.get_default_graph().finalize()

        def rounds(count):
            for _ in range(count):
                sess.run(ops)
                gs.allreduce(gs.broadcast(0.5))
            gs.assert_in_sync(sess)
            return len(sess.graph.get_operations()), support.thread_count(), support.resident_mb()

        with gs.Session() as sess:
            gs.initialize(sess)
            before, after = rounds(200), rounds(1000)
        self.assertEqual(after[0], before[0])
        self.assertLessEqual(
            after[1], before[1] + 2
        )  # Each op may start one, the first time it waits.
        self.assertLess(after[2], before[2] + 10)

    @multiprocess()
    def test_a_graph_can_be_freed(self):
        with tf.Graph().as_default() as graph, tf.Session() as sess:
            sess.run(gs.allreduce(tf.ones([3])))
        reference = weakref.ref(graph)
        del graph, sess
        gc.collect()
        self.assertIsNone(reference())

    @parameterized.parameters("shm", "mpi")
    @support.exhaustive
    def test_a_tensor_over_2_gib(self, backend):
        support.run(support.mpirun(2, support.PROGRAMS / "huge.py", backend), 300).succeeded()


class WaitingTest(support.TestCase):
    @support.slow
    def test_a_session_may_be_freed_right_after_a_wait(self):
        command = support.python(support.PROGRAMS / "quick_release.py")
        self.assertIn("survived", support.run(command).succeeded())

    @multiprocess(deadlock_secs=0.5)
    def test_a_deadlock_shows_each_workers_line(self):
        ops = [gs.allreduce(tf.constant(1.0), name=name) for name in ("loss", "accuracy")]
        with gs.Session() as sess:
            with self.assertRaises(gs.DeadlockError) as caught:
                sess.run(ops[gs.rank()])
            self.assertRegex(
                str(caught.exception), r'worker 0: allreduce "loss" \(collectives_test.py:\d+'
            )
            self.assertIn('worker 1: allreduce "accuracy"', str(caught.exception))
            self.assertEqual(sess.run(ops), [1, 1])

    @multiprocess(deadlock_secs=0.2)
    def test_a_slow_worker_is_named_and_is_no_deadlock(self):
        if gs.is_chief():
            time.sleep(1.5)
            return gs.barrier()
        with mock.patch.object(deadline, "WARN_AFTER_SECS", 0.3), self.assertLogs(
            "graphsync"
        ) as logs:
            gs.barrier()
        self.assertIn("for worker 0 to join worker 1 in barrier", logs.output[0])

    @multiprocess()
    def test_a_failure_is_never_taken_for_a_finish(self):
        engine = api.current().group.engine
        if gs.rank() == 1:
            return engine.leave(gs.PeerFailedError("out of luck"))
        while not engine.transport.exit_statuses():
            time.sleep(0.01)
        arriving = itertools.chain([{}], itertools.repeat(engine.transport.exit_statuses()))
        with mock.patch.object(engine.transport, "exit_statuses", side_effect=arriving):
            self.assertRaisesRegex(gs.PeerFailedError, "out of luck", gs.barrier)

    @multiprocess(job_timeout_secs=2)
    def test_the_jobs_timeout_ends_a_run(self):
        total = gs.allreduce(tf.constant(1.0))
        if gs.is_chief():
            return time.sleep(3.5)
        with gs.Session() as sess, self.assertRaisesRegex(gs.WaitTimeoutError, "worker 0"):
            sess.run(total)


class ArgumentsTest(support.TestCase):
    @multiprocess()
    def test_wrong_arguments_name_the_fix_and_send_nothing(self):
        for error, text, call in [
            (TypeError, 'op="sum"', lambda: gs.allreduce(3)),
            (TypeError, 'op="sum"', lambda: gs.allreduce(tf.constant(3))),
            (TypeError, "needs numbers", lambda: gs.allreduce("text", "sum")),
            (TypeError, "needs numbers", lambda: gs.allreduce(tf.constant(True), "max")),
            (TypeError, "no order", lambda: gs.allreduce(1j, "min")),
            (TypeError, "reduce_gradients", lambda: gs.allreduce([None])),
            (TypeError, "name must", lambda: gs.allreduce(1.0, name=3)),
            (ValueError, "'mean', 'sum'", lambda: gs.allreduce(1.0, "average")),
            (ValueError, "from 0 to 1", lambda: gs.broadcast(1.0, root=2)),
            (ValueError, "above 0", lambda: gs.barrier(timeout_secs=-1)),
            (ValueError, "'fp16'", lambda: gs.reduce_gradients([], compression="zip")),
            (TypeError, "takes a list", lambda: gs.reduce_gradients(tf.ones([2]))),
            (TypeError, "in a list", lambda: gs.broadcast_variables(tf.Variable(1.0))),
        ]:
            if gs.is_chief():
                self.assertRaisesRegex(error, text, call)
        self.assertEqual(gs.allreduce(1, "sum"), 2)

    @multiprocess()
    def test_results_come_in_the_form_given(self):
        results = gs.allreduce((1, 2.0, np.float32(1), np.ones(())), "sum")
        self.assertEqual(list(map(type, results)), [int, float, np.float32, np.ndarray])
        self.assertEqual(gs.allreduce([]), [])


if __name__ == "__main__":
    testing.main()
