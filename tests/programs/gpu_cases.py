"""Collectives on simulated GPUs. gpu_test.py runs this file with them on the library path."""

import gc
import os
import random
import time
from unittest import mock

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized
from gpu_scenarios import CPU, GPU, Descent, Model, logged

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import testing
from graphsync.runtime import api, gpu_kernels
from graphsync.testing import multiprocess
from graphsync.training import buckets
from graphsync.training.options import Options
from graphsync.training.sync import GradientSync
from graphsync.transport import cuda

REFERENCE = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


def computed(tensor, copies=3):
    """Stands for kernels: copies are queued on the compute stream, and their ops return at once."""
    with tf.device(GPU):
        for _ in range(copies):
            tensor = tf.raw_ops.DeepCopy(x=tensor)
    return tensor


def values(rank, shape, dtype=np.float32, step=0):
    return (np.random.RandomState([rank, step]).randint(0, 5, shape) * 4).astype(dtype)


def everyones(*args, **kwargs):
    return [values(rank, *args, **kwargs) for rank in range(gs.size())]


class GpuCase(support.TestCase):
    def setUp(self):
        super().setUp()
        self.before = {name: len(logged(name)) for name in ("ncclAllReduce", "ncclAllGather")}

    def launches(self, name="ncclAllReduce"):
        return logged(name)[self.before[name] :]


class Collectives:
    def test_every_dtype_and_operation(self):
        feeds, cases = {}, []
        for dtype in ["float16", "float32", "float64", "complex64", "int8", "uint8", "int64"]:
            fed = tf.placeholder(dtype, [None, 3])
            feeds[fed] = values(gs.rank(), (5, 3), dtype)
            for op, reference in REFERENCE.items():
                if np.dtype(dtype).kind in {"sum": "iufc", "mean": "fc"}.get(op, "iuf"):
                    cases.append((gs.allreduce(fed, op), reference(everyones((5, 3), dtype), 0)))
        with tf.Session() as sess:
            for result, (_, wanted) in zip(sess.run([op for op, _ in cases], feeds), cases):
                self.assertSame(result, wanted)
        on_host = 6  # The minima and maxima of floats.
        self.assertEqual((gs.backend(), len(self.launches())), ("nccl", len(cases) - on_host))
        self.assertEqual([entry["card"] for entry in logged("context")], [str(gs.rank())])

    def test_a_nan_wins_a_minimum_and_a_maximum(self):
        fed = tf.placeholder(tf.float32, [gs.size()])
        results = [gs.allreduce(computed(fed), op) for op in ("min", "max")]
        with tf.Session() as sess:
            given = np.where(np.arange(gs.size()) == gs.rank(), np.nan, 1)
            self.assertTrue(np.isnan(sess.run(results, {fed: given})).all())

    def test_broadcast_and_allgather(self):
        fed, uneven = tf.placeholder(tf.float32, [4, 2]), tf.placeholder(tf.int64)
        flags, text = tf.placeholder(tf.bool, []), tf.constant(b"%d" % gs.rank())
        last, given = gs.size() - 1, computed(fed)
        results = gs.broadcast([given, text, flags], last) + gs.allgather([given, uneven, flags])
        parts = [values(rank, (rank, 3), np.int64) for rank in range(gs.size())]
        feeds = {fed: values(gs.rank(), (4, 2)), uneven: parts[gs.rank()], flags: gs.rank() % 2}
        wanted = [values(last, (4, 2)), b"%d" % last, True, np.concatenate(everyones((4, 2)))]
        wanted += [np.concatenate(parts), np.arange(gs.size()) % 2]
        with tf.Session(config=support.threads(1)) as sess:
            for result, right in zip(sess.run(results, feeds), wanted):
                self.assertSame(result, right)
        self.assertLen(self.launches("ncclAllGather"), 2)

    def test_reducescatter_and_alltoall(self):
        size, rank = gs.size(), gs.rank()
        fed, splits = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.int32, [size])
        ops = [gs.reducescatter(computed(fed), op) for op in ("mean", "product")]
        rows, counts = gs.alltoall(computed(fed), splits)
        with tf.Session() as sess:
            for length in (2 * size, 20001):
                given = everyones((length, 2))
                table = [np.roll([length - 1, 1, 0, 0][:size], r) for r in range(size)]
                results = sess.run([*ops, rows, counts], {fed: given[rank], splits: table[rank]})
                for result, whole in zip(results, [np.mean(given, 0), np.prod(given, 0)]):
                    self.assertSame(result, np.array_split(whole, size)[rank])
                parts = [np.split(g, np.cumsum(t))[rank] for g, t in zip(given, table)]
                self.assertSame(results[2], np.concatenate(parts))
                self.assertSame(results[3], list(map(len, parts)))
        launched = [
            logged("ncclReduceScatter"),
            logged("ncclReduce"),
            logged("ncclSend") + logged("ncclRecv"),
        ]
        self.assertTrue(all(launched))

    def test_groups_and_join(self):
        fed, ends = tf.placeholder(tf.float32, [3]), gs.group([0, gs.size() - 1])
        total, mean = gs.allreduce(computed(fed), "sum", group=ends), gs.allreduce(computed(fed))
        feeds = {fed: np.full(3, gs.rank())}
        with tf.Session() as sess:
            if ends.included():
                self.assertSame(sess.run(total, feeds), [gs.size() - 1] * 3)
                self.assertLen(self.launches(), 1)
            for step in range(gs.rank() + 1):
                self.assertSame(sess.run(mean, feeds), [(step + gs.size() - 1) / 2] * 3)
            gs.join()

    def test_a_shuffled_build_order_on_one_thread(self):
        feds = [tf.placeholder(tf.float32, [50]) for _ in range(6)]
        order = random.Random(gs.rank()).sample(range(6), 6)
        totals = {i: gs.allreduce(computed(feds[i], i), "sum", name=str(i)) for i in order}
        with tf.Session(config=support.threads(1)) as sess:
            for step in range(0, 30, 6):
                feeds = {fed: values(gs.rank(), 50, step=step + i) for i, fed in enumerate(feds)}
                for i, result in sess.run(totals, feeds).items():
                    self.assertSame(result, sum(everyones(50, step=step + i)))

    def test_the_reducer_launches_once_for_each_bucket(self):
        shapes = [(300,), (2, 3), (), (0, 2), (300,), (7,), (300,)]
        feds = [tf.placeholder(tf.float32, shape) for shape in shapes]
        with mock.patch.object(buckets, "GPU_BUCKET_BYTES", 1500):
            means = gs.reduce_gradients([computed(fed, 1) for fed in feds])
        with tf.Session() as sess:
            results = sess.run(means, {f: values(gs.rank(), s) for f, s in zip(feds, shapes)})
        for result, shape in zip(results, shapes):
            self.assertSame(result, np.mean(everyones(shape), 0))
        self.assertCountEqual([entry["count"] for entry in self.launches()], ["607", "307"])

    def test_a_mismatch_is_refused_before_anything_is_launched(self):
        fed = tf.placeholder(tf.float32, [None])
        total = gs.allreduce(computed(fed), "sum")
        odd = gs.rank() == 1
        others = [gs.allreduce(fed, "max" if odd else "sum"), gs.broadcast(fed, int(odd))]
        with tf.device(CPU if odd else GPU):
            others.append(gs.allreduce(tf.identity(fed)))
        with gs.Session() as sess:
            with self.assertRaisesRegex(gs.MismatchError, r"(?s)float32\[4\].*float32\[5\]"):
                sess.run(total, {fed: np.ones(4 + odd)})
            for op, text in zip(others, ["max", "root 1", "place the tensor alike"]):
                self.assertRaisesRegex(gs.MismatchError, text, sess.run, op, {fed: [1]})
            self.assertEmpty(self.launches())
            self.assertSame(sess.run(total, {fed: [1]}), [gs.size()])


@support.everywhere(workers=2)
class TwoWorkersTest(Collectives, GpuCase):
    pass


@support.everywhere(workers=4)
class FourWorkersTest(Collectives, GpuCase):
    pass


class OrderingTest(GpuCase):
    @multiprocess(4)
    def test_groups_that_overlap_launch_in_one_order(self):
        groups = [gs.group(ranks) for ranks in ([0, 1], [1, 2], [0, 2], [0, 1, 2], [0, 1, 2, 3])]
        groups = [group for group in groups if group.included()]
        feeds = [tf.placeholder(tf.float32, [3]) for _ in groups]
        totals = [gs.allreduce(computed(f), "sum", group=g) for f, g in zip(feeds, groups)]
        with tf.Session(config=support.threads(8)) as sess:
            for step in range(30):
                found = sess.run(totals, dict.fromkeys(feeds, values(gs.rank(), 3, step=step)))
                wanted = [sum(values(r, 3, step=step) for r in group.ranks) for group in groups]
                self.assertSame(found, wanted)
        self.assertLen(self.launches(), 30 * len(groups))

    def wrong_steps(self):
        """At the launch the input is still being written, and later ops want its memory."""
        fed = tf.placeholder(tf.float32, [1000])
        total = computed(gs.allreduce(computed(fed, 4 + 8 * gs.rank()), "sum"), 1)
        with tf.device(GPU), tf.control_dependencies(
            [total.graph.get_operation_by_name("graphsync_gpu_allreduce/hold")]
        ):
            overwriting = [computed(tf.identity(np.zeros(1000, np.float32))) for _ in range(4)]
        with tf.Session() as sess:
            results = [
                sess.run([total, overwriting], {fed: values(gs.rank(), 1000, step=step)})[0]
                for step in range(12)
            ]
        wrong = [np.any(r != sum(everyones(1000, step=step))) for step, r in enumerate(results)]
        return gs.allreduce(int(sum(wrong)), "sum")

    @multiprocess()
    def test_with_events(self):
        self.assertEqual(self.wrong_steps(), 0)
        self.assertEndsWith(*gpu_kernels.describe_gpus(), "events")

    @multiprocess()
    def test_with_a_stream_that_fails_its_test(self):
        self.enter_context(mock.patch.dict(gpu_kernels._uses_events, clear=True))
        self.enter_context(mock.patch.object(cuda.Gpu, "owns", return_value=False))
        self.assertEqual(self.wrong_steps(), 0)
        self.assertEndsWith(*gpu_kernels.describe_gpus(), "cuCtxSynchronize")

    @parameterized.parameters((cuda.Gpu, "wait_for"), (cuda.Event, "synchronize"))
    @multiprocess()
    def test_it_goes_wrong_without(self, owner, wait):
        self.enter_context(mock.patch.object(owner, wait, lambda *_: None))
        self.assertGreater(self.wrong_steps(), 0)

    @multiprocess()
    def test_a_launch_overlaps_later_work_on_the_gpu(self):
        fed = tf.placeholder(tf.float32, [1000])
        early = computed(fed, 1)
        total = gs.allreduce(early, "sum")
        with tf.control_dependencies(
            [total.graph.get_operation_by_name("graphsync_gpu_allreduce/hold")]
        ):
            later = computed(early, 1)
        with tf.device(CPU):
            ended = tf.py_func(lambda _: time.monotonic(), [later], tf.float64)
        with tf.Session(config=support.threads(1)) as sess:
            sess.run(total, {fed: np.ones(1000)})
            time.sleep(1.0 * gs.rank())
            began = time.monotonic()
            times = gs.allgather_object((began, sess.run([total, ended], {fed: np.ones(1000)})[1]))
        self.assertLess(times[0][1], times[1][0], "worker 0's GPU has waited for worker 1")

    @multiprocess()
    def test_a_run_that_fails_keeps_no_buffer(self):
        total = gs.allreduce(computed(tf.ones([1000])))
        with tf.Session() as sess:
            sess.run(total)
            sess.run(total.graph.get_operation_by_name("graphsync_gpu_allreduce/hold"))
        gc.collect()
        self.assertEmpty(gpu_kernels.held)


class GraphsTest(GpuCase):
    @multiprocess()
    def test_without_grappler(self):
        config, model = support.threads(1), Model()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.Session(config=config) as sess:
            gs.initialize(sess)
            model.train(sess)
        self.assertLen(self.launches(), 20)

    @parameterized.parameters("replica", "merge_call")
    @multiprocess()
    def test_under_a_strategy(self, place):
        strategy = tf.distribute.MirroredStrategy([GPU], tf.distribute.ReductionToOneDevice())
        fed = tf.placeholder(tf.float32, [9])

        def in_replica():
            if place == "replica":
                return gs.reduce_gradients([computed(fed)])[0]
            return tf.distribute.get_replica_context().merge_call(
                lambda _, gradient: gs.reduce_gradients([gradient])[0], (computed(fed),)
            )

        with strategy.scope():
            mean = strategy.extended.call_for_each_replica(in_replica)
        with tf.Session() as sess:
            result = sess.run(
                strategy.experimental_local_results(mean), {fed: values(gs.rank(), 9)}
            )
        self.assertSame(result[0], np.mean(everyones(9), 0))
        self.assertLen(self.launches(), 1)

    @parameterized.parameters(False, True)
    @multiprocess()
    def test_control_flow_and_gradients(self, v2):
        if v2:
            tf.enable_control_flow_v2()
            self.addCleanup(tf.disable_control_flow_v2)
        fed, flag = tf.placeholder(tf.float32, [2]), tf.placeholder(tf.bool, [])

        def body(i, value):
            with tf.device(CPU):
                i += 1
            return i, gs.allreduce(value, "sum")

        def goes_on(i, _):
            with tf.device(CPU):
                return i < 3

        _, looped = tf.while_loop(goes_on, body, [0, fed])
        chosen = tf.cond(flag, lambda: gs.allreduce(fed, "max"), lambda: gs.allreduce(fed, "min"))
        (slope,) = tf.gradients(gs.allreduce(fed, "sum"), fed, grad_ys=fed)
        with tf.Session() as sess:
            results = sess.run([looped, chosen, slope], {fed: [gs.rank(), 1], flag: True})
        self.assertSame(results, [[4, 8], [1, 1], [1, 2]])
        self.assertLen(self.launches(), 4)

    @multiprocess()
    def test_the_values_of_a_sparse_gradient_stay_on_the_gpu(self):
        """`ArithmeticTest` checks the values, for which a simulated GPU has no kernel."""
        rows, downloads = tf.placeholder(tf.float32, [3, 2000]), len(logged("download"))
        sparse = tf.IndexedSlices(computed(rows), tf.constant([0, gs.rank() + 1, 0]), [9, 2000])
        (joined,) = gs.reduce_gradients([sparse], "sum")
        sync = GradientSync(Options("sum"))
        with sync.summing_repeats(True):
            (summed,) = sync.reduce([sparse], [None])
        with tf.Session() as sess:
            for each, wanted in [(joined, [0, 1, 0, 0, 2, 0]), (summed, [0, 1, 2])]:
                fetches = [each.indices, computed(each.values).op]
                self.assertSame(sess.run(fetches, {rows: np.ones((3, 2000))})[0], wanted)
        self.assertEqual([entry["count"] for entry in self.launches()], ["6000"])
        self.assertLen(logged("download"), downloads)

    @multiprocess()
    def test_the_stand_in(self):
        fed = tf.placeholder(tf.float32, [2])
        given = computed(fed)
        results = [hvd.allreduce(given), hvd.allgather(given), hvd.broadcast(given, 1)]
        with tf.Session() as sess:
            found = sess.run(results, {fed: [gs.rank(), 4]})
        self.assertEqual([list(value) for value in found], [[0.5, 4], [0, 4, 1, 4], [1, 4]])
        self.assertEqual([len(self.launches()), len(self.launches("ncclAllGather"))], [1, 1])
        self.assertEqual(hvd.nccl_built(), 23007)

    @multiprocess(2, ps=1)
    def test_with_a_ps(self):
        fed = tf.placeholder(tf.float32, [3])
        with tf.device(gs.replica_device_setter()):
            weights = tf.Variable(np.zeros(3, np.float32), use_resource=True)
            train = gs.DistributedOptimizer(Descent(), "sum").apply_gradients(
                [(computed(fed), weights)]
            )
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train, {fed: [1, 2, gs.rank()]})
            self.assertSame(sess.run(weights), [-2, -4, -1])
        self.assertLen(self.launches(), 1)
        other = tf.ConfigProto(gpu_options={"visible_device_list": "3"})
        self.assertRaisesRegex(gs.SetupError, "before init", gs.Session, other)

    @multiprocess()
    def test_a_saved_graph_opens_without_graphsync(self):
        with tf.device(CPU):
            x, weight = tf.placeholder(tf.float32, name="x"), tf.Variable(3.0, use_resource=True)
            y = tf.multiply(x, weight, name="y")
        gs.allreduce(computed(y, 0) + 1)
        self.assertIn("graphsync_hold", str(y.graph.as_graph_def()))
        if gs.is_chief():
            with tf.Session() as sess:
                sess.run(weight.initializer)
                tf.train.Saver().save(sess, f"{self.shared_dir}/model")
                tf.saved_model.simple_save(sess, f"{self.shared_dir}/export", {"x": x}, {"y": y})
            command = support.python(support.PROGRAMS / "predict.py", self.shared_dir)
            output = support.run(command, env={"CUDA_VISIBLE_DEVICES": ""}).succeeded()
            self.assertIn("predictions: 6.0 6.0 6.0", output)

    @multiprocess()
    def test_an_error_inside_nccl_aborts_it_everywhere(self):
        total, aborts = gs.allreduce(computed(tf.ones([9]))), len(logged("ncclCommAbort"))
        with gs.Session() as sess:
            sess.run(total)
            if gs.rank() == 1:
                self.enter_context(mock.patch.dict(os.environ, MOCK_NCCL_ASYNC_ERROR="2"))
                self.enter_context(
                    mock.patch.object(cuda.Gpu, "wait_for", lambda *_: time.sleep(1))
                )
            with self.assertRaisesRegex(gs.PeerFailedError, "NCCL failed on worker 1 in allreduce"):
                sess.run(total)
        self.assertLen(logged("ncclCommAbort"), aborts + 1)


class ArithmeticTest(GpuCase):
    """The graph that is built for GPUs, run where kernels compute."""

    @parameterized.product(compression=[None, "fp16", "bf16"], version=[(2, 7), (2, 30)])
    @multiprocess()
    def test_training_equals_one_process(self, compression, version):
        api.current().group.connection.gpu_router.version = version

        def build(x, ids, wrap):
            optimizer = wrap(tf.train.GradientDescentOptimizer(0.1), compression=compression)
            train = optimizer.minimize(models.perceptron(x, ids) + models.embedding(x, ids))
            names.update(op.name.split("/")[-1] for op in x.graph.get_operations())
            return train

        names, no_gpu = set(), tf.ConfigProto(device_count={"GPU": 0})
        with mock.patch.object(tf, "Session", lambda real=tf.Session: real(config=no_gpu)):
            models.assert_equals_one_process(build, 2e-3 if compression else 2e-5, config=no_gpu)
        self.assertEqual("hold" in names, (compression, version) != ("bf16", (2, 7)))


if __name__ == "__main__":
    testing.main()
