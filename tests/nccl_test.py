"""The NCCL path: all that can be shown without a GPU, and then the real thing if there are two."""

import random
import time
import unittest
from unittest import mock

import models
import numpy as np
import strategy_test
import support
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels

import graphsync as gs
from graphsync import job, testing, tf_compat
from graphsync.cluster import gpus, server
from graphsync.graph import nccl
from graphsync.testing import multiprocess
from graphsync.transport import turns

SGD = tf.train.GradientDescentOptimizer


def two_optimizers(x, ids, wrap):
    return [
        wrap(SGD(0.1)).minimize(model(x, ids)) for model in (models.perceptron, models.embedding)
    ]


def ops_of_type(kind):
    return [op for op in tf.get_default_graph().get_operations() if op.type == kind]


class Reducing:
    """Holds through TensorFlow's ring on CPUs, and through NCCL on GPUs."""

    def test_two_optimizers_equal_one_process(self):
        self.assertEqual(gs.backend(), "nccl")
        with mock.patch.object(nccl, "BUCKET_BYTES", 1000):
            models.assert_equals_one_process(two_optimizers)

    def test_every_dtype(self):
        dtypes = [tf.float16, tf.float32, tf.float64, tf.bfloat16, tf.int32, tf.complex64]
        fed = tf.placeholder(tf.float32, [None])
        given = [tf.cast(tf.fill([3], gs.rank() + 1.0), dtype) for dtype in dtypes] + [fed]
        totals = gs.reduce_gradients(given, "sum")
        (large,) = gs.reduce_gradients([tf.constant([6e4], tf.float16)])
        self.assertLen(ops_of_type("CollectiveReduce"), 4 if tf_compat.VERSION > (1, 15) else 2)
        with gs.Session() as sess:
            for total in sess.run(totals, {fed: [gs.rank() + 1] * 3}):
                self.assertSame(total.real.astype(np.float32), [3, 3, 3])
            self.assertEqual(sess.run(large), 6e4)

    def test_launches_are_in_one_order_whatever_is_ready_first(self):
        def dawdle():
            time.sleep(random.random() / 100)
            return np.float32(1)

        events, begin, release = [], turns.Turn.begin, turns.Turnstile.release
        self.enter_context(
            mock.patch.object(turns.Turn, "begin", lambda t: events.append(t.key) or begin(t))
        )
        self.enter_context(
            mock.patch.object(
                turns.Turnstile, "release", lambda t: events.append(None) or release(t)
            )
        )
        late = [tf.reshape(tf.py_func(dawdle, [], tf.float32), []) for _ in range(4)]
        totals = [
            gs.reduce_gradients([value * number], "sum")[0] for number, value in enumerate(late)
        ]
        with gs.Session() as sess:
            for _ in range(15):
                self.assertEqual(sess.run(totals), [0, 2, 4, 6])
        self.assertEqual(events[1::2], [None] * 60)  # Each has ended before the next begins.
        self.assertEqual(*gs.allgather_object(events))

    def test_a_mismatch_is_refused_before_anything_is_launched(self):
        (total,) = gs.reduce_gradients([tf.ones([4 + gs.rank()])])
        with gs.Session() as sess:
            self.assertRaisesRegex(
                gs.MismatchError, r"(?s)float32\[4\].*float32\[5\]", sess.run, total
            )

    def test_a_plain_session_fails_at_once_with_the_fix(self):
        (total,) = gs.reduce_gradients([tf.ones([4])])
        with gs.Session() if gs.is_chief() else tf.Session(config=gs.session_config()) as sess:
            with self.assertRaisesRegex(
                tf.errors.InvalidArgumentError, "worker 1 .*graphsync.Session"
            ):
                sess.run(total)

    def test_a_finished_worker_stops_the_other(self):
        (total,) = gs.reduce_gradients([tf.ones([4])])
        with gs.Session() as sess:
            sess.run(total)
            if gs.is_chief():
                self.assertRaisesRegex(
                    tf.errors.OutOfRangeError, "worker 1 finished", sess.run, total
                )


@support.everywhere(workers=2)
class RingTest(Reducing, support.TestCase):
    def setUp(self):
        super().setUp()
        support.pretend_gpus(self)
        support.rejoin()

    def test_under_a_strategy(self):
        strategy = strategy_test.mirrored()
        with strategy.scope():
            w = tf.Variable(1.0)
            optimizer = gs.DistributedOptimizer(SGD(1.0), "sum")
            train = strategy.extended.call_for_each_replica(
                lambda: optimizer.minimize(w * strategy_test.one_to_four())
            )
        self.assertLen(ops_of_type("CollectiveReduce"), 1)
        with strategy_test.session() as sess:
            gs.initialize(sess)
            sess.run(strategy.experimental_local_results(train))
            self.assertEqual(sess.run(strategy.experimental_local_results(w)), (-9, -9))

    def test_the_partition_graphs_hold_a_total_order(self):
        with mock.patch.object(nccl, "BUCKET_BYTES", 1):
            totals = gs.reduce_gradients([tf.random_uniform([3]) for _ in range(4)])
        metadata = tf.RunMetadata()
        with gs.Session() as sess:
            sess.run(
                totals, options=tf.RunOptions(output_partition_graphs=True), run_metadata=metadata
            )
        nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}

        def before(name):
            found, stack = set(), [name]
            while stack:
                fresh = {
                    text.lstrip("^").split(":")[0] for text in nodes[stack.pop()].input
                } - found
                found |= fresh
                stack += fresh
            return [nodes[name].op for name in found]

        order = sorted(
            (
                before(n.name).count("CollectiveReduce"),
                before(n.name).count("DatasetToSingleElement"),
                n.attr["instance_key"].i,
            )
            for n in nodes.values()
            if n.op == "CollectiveReduce"
        )
        # Each comes after all earlier ones, and after the wait for its own turn.
        self.assertEqual([entry[:2] for entry in order], [(0, 1), (1, 2), (2, 3), (3, 4)])
        self.assertEqual(*gs.allgather_object(order))


@unittest.skipUnless(len(gpus.visible()) >= 2, "needs two GPUs")
@support.everywhere(workers=2, backend="nccl")
class GpuTest(Reducing, support.TestCase):
    pass


class WithoutGpusTest(support.TestCase):
    @multiprocess()
    def test_every_op_of_the_gpu_graph_has_a_gpu_kernel(self):
        if not tf.test.is_built_with_cuda():
            self.skipTest("this TensorFlow registers no GPU kernels")
        support.pretend_gpus(self, device_type="GPU")
        support.rejoin()
        dtypes = [tf.float16, tf.float32, tf.float64, tf.bfloat16, tf.complex64]
        gs.reduce_gradients([tf.placeholder(dtype, [2, 3]) for dtype in dtypes * 2])
        hints = [op.get_attr("communication_hint") for op in ops_of_type("CollectiveReduce")]
        self.assertEqual(hints, [b"nccl"] * 3)
        on_gpu = [op for op in tf.get_default_graph().get_operations() if "GPU" in op.device]
        self.assertContainsSubset(
            {"CollectiveReduce", "ConcatV2", "SplitV", "RealDiv"}, {op.type for op in on_gpu}
        )
        for op in on_gpu:
            fitting = [
                kernel
                for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
                if kernel.device_type in ("GPU", "DEFAULT")
                and all(
                    op.node_def.attr[c.name].type in c.allowed_values.list.type
                    for c in kernel.constraint
                )
            ]
            self.assertNotEmpty(fitting, op.node_def)

    @multiprocess()
    def test_each_worker_gets_its_own_card_unless_the_script_chooses(self):
        support.pretend_gpus(self, list("abcd"))
        for chosen in ["", str(gs.local_rank()), str(gs.local_rank() + 2)]:
            support.rejoin()
            config = tf.ConfigProto(
                gpu_options={"visible_device_list": chosen, "allow_growth": True}
            )
            with mock.patch.object(server, "start_server") as start, mock.patch.object(
                server, "set_marker"
            ):
                card = gs.session_config(config).gpu_options.visible_device_list
                gs.target()
            started = start.call_args[0][1]
            self.assertEqual(
                [card, started.gpu_options.visible_device_list], [chosen or str(gs.rank())] * 2
            )
            self.assertTrue(started.gpu_options.allow_growth)
        config.gpu_options.visible_device_list = "0,1"
        self.assertRaisesRegex(gs.SetupError, "CUDA_VISIBLE_DEVICES", gs.session_config, config)

    @multiprocess()
    def test_more_workers_than_gpus(self):
        support.pretend_gpus(self, ["the only card"])
        self.assertRaisesRegex(
            gs.SetupError, "more workers than GPUs", support.rejoin, backend="nccl"
        )
        with mock.patch("graphsync.log.logger.warning") as warning:
            support.rejoin()
        self.assertEqual(gs.backend(), "shm")
        self.assertEqual("more workers than GPUs" in str(warning.call_args), gs.is_chief())
        self.assertTrue(gs.session_config().gpu_options.allow_growth)

    @multiprocess(3)
    def test_with_a_ps_which_gets_no_card(self):
        support.pretend_gpus(self)
        support.rejoin(num_ps=1, block_ps=False)
        self.assertEqual(dict(gs.session_config().device_count), {"GPU": 0} if gs.is_ps() else {})
        if not gs.is_ps():
            models.assert_equals_one_process(two_optimizers)

    @multiprocess()
    def test_a_launch_that_never_completes_is_reported(self):
        support.pretend_gpus(self)
        support.rejoin(deadlock_secs=0.5)
        member = job.current()
        with mock.patch.object(member, "abort") as abort:
            member.engine.call(turns.Turn(member.turnstile, [("operation", "test")], True))
            time.sleep(1.5)
        self.assertRegex(abort.call_args[0][0], "agreed to launch .* has not completed")


if __name__ == "__main__":
    testing.main()
