"""What every transport must do. One set of tests runs on each."""

import os
import random
import time
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync import testing
from graphsync.cluster import gpus
from graphsync.transport import libnccl

INTEGERS = [tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64]
REALS = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
COMPLEX = [tf.complex64, tf.complex128]
REFERENCE = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
OPS = {**REFERENCE, "product": np.prod}
# Around the sizes at which data rides on a message, is fused, and is cut into chunks.
LENGTHS = [0, 1, 3, 511, 2047, 7680, 7681, 16385, 65536, 65537, 300001, 1100003]


def small_numbers(rank, shape, dtype):
    """Multiples of the job's size, so that even a mean in 16 bits is exact."""
    values = np.random.RandomState(rank).randint(0, 5, shape) * gs.size()
    values = np.asarray(values, np.float32).astype(dtype.as_numpy_dtype)
    return np.asarray(values * (1 + 1j)).astype(values.dtype) if dtype.is_complex else values


def wide(values):
    values = np.asarray(values)
    return values if values.dtype.kind == "c" else values.astype(np.float32)


def expected(op, shape, dtype):
    return REFERENCE[op]([wide(small_numbers(r, shape, dtype)) for r in range(gs.size())], axis=0)


def cases():
    for dtype in INTEGERS + REALS + COMPLEX:
        for op in REFERENCE:
            if dtype not in {"mean": INTEGERS, "sum": []}.get(op, COMPLEX):
                yield dtype, op


class Conformance:
    backend = None

    def test_job(self):
        self.assertEqual(gs.backend(), self.backend)
        self.assertEqual(gs.allgather_object(gs.rank()), list(range(gs.size())))
        self.assertEqual(gs.is_chief(), gs.rank() == 0)
        self.assertFalse(gs.is_ps())

    def test_allreduce_of_every_dtype_at_once(self):
        for dtype, op in cases():
            for shape in [(), (2, 3), (0, 4), (40000,)]:
                with self.subTest(dtype=dtype.name, op=op, shape=shape):
                    given = small_numbers(gs.rank(), shape, dtype)
                    result = gs.allreduce(given, op)
                    self.assertEqual(result.dtype, given.dtype)
                    self.assertClose(wide(result), expected(op, shape, dtype), 1e-6)
                    self.assertSame(wide(given), wide(small_numbers(gs.rank(), shape, dtype)))

    def test_allreduce_of_every_dtype_in_a_graph(self):
        feeds, ops = {}, []
        for dtype, op in cases():
            fed = tf.placeholder(dtype, [None, 3])
            feeds[fed] = small_numbers(gs.rank(), (5, 3), dtype)
            ops.append(gs.allreduce(fed, op))
            self.assertEqual(ops[-1].shape.as_list(), [None, 3])
        with tf.Session() as sess:
            for (dtype, op), result in zip(cases(), sess.run(ops, feeds)):
                self.assertEqual(result.dtype, dtype.as_numpy_dtype)
                self.assertClose(wide(result), expected(op, (5, 3), dtype), 1e-6)

    def test_random_lists_match_numpy_with_the_same_bits_everywhere(self):
        choices = random.Random(7)
        for trial in range(25):
            op = choices.choice(list(REFERENCE))
            specs = [
                (choices.choice(LENGTHS), choices.choice([np.float32, np.float64]))
                for _ in range(choices.randint(1, 4))
            ]
            given = [
                [np.random.RandomState([trial, r, n]).randn(n).astype(d) for n, d in specs]
                for r in range(gs.size())
            ]
            for result, parts in zip(gs.allreduce(given[gs.rank()], op), zip(*given)):
                self.assertClose(result, REFERENCE[op](parts, axis=0))
                self.assertSameEverywhere(result)

    def test_awkward_numbers(self):
        self.assertSame(
            gs.allreduce(np.full(40000, 6e4, np.float16)), np.full(40000, 6e4, np.float16)
        )
        self.assertEqual(gs.allreduce(np.int64(2**60 + 1), "sum"), gs.size() * (2**60 + 1))
        for op in REFERENCE:
            self.assertTrue(
                np.isnan(gs.allreduce(np.nan if gs.rank() == gs.size() - 1 else 1.0, op))
            )
        transposed = np.arange(6.0).reshape(2, 3).T
        self.assertSame(gs.allreduce(transposed), transposed)
        self.assertSame(gs.allreduce(transposed.astype(">f8")), transposed)

    def test_subnormal_numbers_do_not_depend_on_who_was_late(self):
        fed = tf.placeholder(tf.float32)
        total = gs.allreduce(fed, "sum")
        with tf.Session() as sess:
            for late in range(gs.size()):
                time.sleep(0.05 * (gs.rank() == late))
                self.assertEqual(sess.run(total, {fed: 2.0**-140}), gs.size() * 2.0**-140)

    def test_allgather(self):
        rows = [0, 1, 3, 2][: gs.size()]
        for width in [2, 200000]:
            parts = [np.full((n, width), r, np.int32) for r, n in enumerate(rows)]
            self.assertSame(gs.allgather(parts[gs.rank()]), np.concatenate(parts))
        self.assertSame(gs.allgather(gs.rank()), np.arange(gs.size()))
        fed = tf.placeholder(tf.string, [None])
        texts, flags = gs.allgather([fed, tf.constant([True])])
        with tf.Session() as sess:
            results = sess.run([texts, flags], {fed: [b"%d" % gs.rank()] * rows[gs.rank()]})
        self.assertEqual(
            list(results[0]), [b"%d" % r for r, n in enumerate(rows) for _ in range(n)]
        )
        self.assertSame(results[1], [True] * gs.size())

    def test_allgather_of_random_lists_with_large_and_small_parts(self):
        choices = random.Random(0)
        for _ in range(12):
            columns = []
            for _ in range(choices.randrange(1, 4)):
                dtype = choices.choice([tf.bool, *INTEGERS, *REALS, *COMPLEX]).as_numpy_dtype
                row = choices.choice([(), (0,), (3,), (2, 2)])
                numbers = np.random.RandomState(choices.randrange(1000))
                lengths = [choices.choice([0, 1, 5000, 140001]) for _ in range(gs.size())]
                parts = [numbers.randint(0, 100, (2 * n, *row)).astype(dtype) for n in lengths]
                columns.append([part[::2] for part in parts])
            results = gs.allgather([parts[gs.rank()] for parts in columns])
            for result, parts in zip(results, columns):
                whole = np.concatenate(parts)
                self.assertEqual((result.dtype, result.shape), (whole.dtype, whole.shape))
                self.assertTrue(result.tobytes() == whole.tobytes())

    def test_products_and_reducescatter(self):
        for op, dtype, shape in [
            ("product", np.float32, (7, 3)),
            ("product", np.int64, (2,)),
            ("mean", np.float16, (1, 2)),
            ("sum", np.float64, (200002,)),
            ("max", np.int32, (4, 0)),
            ("min", np.float32, (0, 2)),
        ]:
            parts = [np.random.RandomState(r).randint(0, 3, shape) * 3 for r in range(gs.size())]
            given, whole = parts[gs.rank()].astype(dtype), OPS[op](parts, axis=0)
            share, fed = np.array_split(whole, gs.size())[gs.rank()], tf.placeholder(dtype, shape)
            ops = [gs.allreduce(fed, op), gs.reducescatter(fed, op)]
            self.assertEqual(ops[1].shape.as_list(), list(share.shape))
            with tf.Session() as sess:
                for results in [sess.run(ops, {fed: given}) for _ in range(3)] + [
                    (gs.allreduce(given, op), gs.reducescatter(given, op))
                ]:
                    self.assertSame(results[0], whole)
                    self.assertSame(results[1], share)
                    self.assertEqual(results[1].dtype, dtype)

    def test_alltoall_with_random_splits(self):
        choices, size = np.random.RandomState(3), gs.size()
        for dtype, row in [
            (np.float32, (3,)),
            (np.bool_, ()),
            (np.int32, (0,)),
            (np.float64, (2, 2)),
        ]:
            fed, splits = tf.placeholder(dtype, [None, *row]), tf.placeholder(tf.int64, [size])
            op = gs.alltoall(fed, splits)
            with tf.Session() as sess:
                for most in (3, 3, 1, 40000):
                    table = choices.randint(0, most, (size, size))
                    sent = [
                        [choices.randint(0, 9, (n, *row)).astype(dtype) for n in r] for r in table
                    ]
                    given = np.concatenate(sent[gs.rank()]), table[gs.rank()]
                    for rows, counts in [
                        sess.run(op, dict(zip((fed, splits), given))),
                        gs.alltoall(*given),
                    ]:
                        self.assertSame(rows, np.concatenate([parts[gs.rank()] for parts in sent]))
                        self.assertSame(counts, table[:, gs.rank()])
        self.assertSame(gs.alltoall(np.full(2 * size, gs.rank()))[0], np.repeat(range(size), 2))

    def test_groups(self):
        last = gs.size() - 1
        groups = [gs.group({last, 0}), gs.group(range(1, gs.size()) or [0]), gs.group([last])]
        fed = tf.placeholder(tf.float32, [None])
        ops = [
            [
                gs.allreduce(fed, "sum", group=group),
                gs.allgather(fed[:1], group=group),
                gs.broadcast(fed[0], group.ranks[-1], group=group),
                gs.reducescatter(fed, "sum", group=group)[0],
                gs.alltoall(fed[: group.size()], group=group)[0],
            ]
            for group in groups
        ]
        mine = [(group, op) for group, op in zip(groups, ops) if group.included()]
        with tf.Session(config=support.threads(1)) as sess:
            for _ in range(3):
                results = sess.run([op for _, op in mine], {fed: np.full(50000, gs.rank())})
                for (group, _), (total, gathered, sent, share, rows) in zip(mine, results):
                    self.assertSame(
                        [total[-1], sent, share],
                        [sum(group.ranks), group.ranks[-1], sum(group.ranks)],
                    )
                    self.assertSame([gathered, rows], [group.ranks] * 2)
        for group, _ in mine:
            self.assertEqual(gs.allgather_object(gs.rank(), group=group), group.ranks)
            self.assertEqual(
                gs.broadcast_object(gs.rank(), group.ranks[-1], group=group), group.ranks[-1]
            )
            self.assertEqual(group.ranks[group.rank()], gs.rank())
            gs.barrier(group=group)
        gs.barrier()

    def test_join_weights_and_moments(self):
        """Worker r takes r + 1 steps."""
        fed = tf.placeholder(tf.float32, [None])
        rows = tf.IndexedSlices(fed[:1], tf.constant([gs.rank()]), tf.constant([4]))
        dense, sparse = gs.reduce_gradients([tf.fill([70000], fed[0]), rows])
        ops = [
            dense[0],
            tf.convert_to_tensor(sparse),
            gs.allreduce(fed[0], "min"),
            gs.moments(fed, 0),
        ]
        ops += gs.reduce_gradients([fed[0]], weight=tf.size(fed))
        with tf.Session() as sess:
            for step in range(gs.rank() + 1):
                active = np.arange(step, gs.size()) + 1.0
                mean, table, least, moments, weighted = sess.run(
                    ops, {fed: [gs.rank() + 1] * (gs.rank() + 1)}
                )
                values = np.repeat(active, active.astype(int))
                self.assertClose([mean, least, weighted], [active.mean(), step + 1, values.mean()])
                self.assertClose(table[: gs.size()], [0] * step + list(active / len(active)))
                self.assertClose(moments, [values.mean(), values.var()])
                self.assertEqual(gs.allreduce(2, "product"), 2 ** len(active))
            self.assertEqual(gs.join(), gs.size() - 1)
            self.assertClose(sess.run(dense, {fed: [gs.rank()]})[0], (gs.size() - 1) / 2)

    def test_broadcast(self):
        for root in range(gs.size()):
            given = [
                gs.rank(),
                f"from {gs.rank()}",
                b"%d\0" % gs.rank(),
                np.full(400001, gs.rank()),
            ]
            number, text, data, large = gs.broadcast(given, root)
            self.assertEqual([number, text, data], [root, f"from {root}", b"%d\0" % root])
            self.assertSame(large, np.full(400001, root))
        with tf.Session() as sess:
            self.assertEqual(sess.run(gs.broadcast(tf.constant(b"%d\0" % gs.rank()))), b"0\0")

    def test_objects(self):
        last = gs.size() - 1
        self.assertEqual(gs.broadcast_object({"rank": gs.rank()}, last), {"rank": last})
        self.assertEqual(
            gs.allgather_object("x" * 10 ** (3 * gs.rank() % 7)),
            ["x" * 10 ** (3 * r % 7) for r in range(gs.size())],
        )

    def test_broadcast_variables(self):
        def values(r):
            return [
                b"w%d" % r,
                r % 2 == 0,
                np.int64([r, 2**40]),
                np.float16([[r]]),
                float(r),
                np.zeros([0, 2]),
            ]

        root = gs.size() - 1
        made = [
            tf.Variable(v, use_resource=kind) for kind in (False, True) for v in values(gs.rank())
        ]
        update = gs.broadcast_variables(root=root)
        with tf.Session() as sess:
            if gs.rank() == root:
                sess.run(tf.global_variables_initializer())
            sess.run(update)
            for result, value in zip(sess.run(made), values(root) * 2):
                self.assertSame(result, value)
            gs.assert_in_sync(sess, made)

    def test_barrier_holds_everyone_back(self):
        time.sleep(0.1 * gs.rank())
        arrived = time.monotonic()
        gs.barrier("here")
        left = time.monotonic()
        self.assertGreaterEqual(left, max(gs.allgather_object(arrived)))

    def test_independent_ops_in_any_order(self):
        def dawdle(value):
            time.sleep(random.choice([0, 0, 0, 0, 0.0002, 0.003]) * (random.random() < 0.2))
            return value

        step = tf.placeholder(tf.float32, [])
        order = random.Random(gs.rank()).sample(range(20), 20)
        inputs = {i: tf.py_func(dawdle, [step * i + gs.rank()], tf.float32) for i in order}
        totals = {i: gs.allreduce(tf.fill([4], inputs[i]), "sum", name=f"op {i}") for i in order}
        ranks = sum(range(gs.size()))
        for count in (1, 8):
            with tf.Session(config=support.threads(count)) as sess:
                for number in range(20):
                    results = sess.run(totals, {step: number})
                    self.assertEqual(
                        {i: value[0] for i, value in results.items()},
                        {i: number * i * gs.size() + ranks for i in order},
                    )

    def test_reduce_gradients(self):
        sparse = tf.IndexedSlices(
            tf.ones([2, 2]), tf.constant([0, gs.rank() + 1]), tf.constant([5, 2])
        )
        dense, nothing, rows = gs.reduce_gradients(
            [tf.fill([300000], gs.rank() + 1.0), None, sparse], "sum"
        )
        self.assertIsNone(nothing)
        self.assertIsInstance(rows, tf.IndexedSlices)
        with gs.Session() as sess:
            dense, rows = sess.run([dense, tf.convert_to_tensor(rows)])
        self.assertSame(dense, np.full(300000, sum(range(gs.size() + 1))))
        self.assertSame(rows[:, 0], [gs.size()] + [1] * gs.size() + [0] * (4 - gs.size()))


class ManyWorkers(Conformance):
    def test_disagreements_raise_everywhere_and_the_job_goes_on(self):
        odd = gs.rank() == 1
        for call, sides in [
            (lambda: gs.allreduce(np.zeros((3, 2) if odd else (2, 3))), ["[2,3]", "[3,2]"]),
            (lambda: gs.allreduce(np.zeros(4 + odd)), ["float64[4]", "float64[5]"]),
            (lambda: gs.allreduce(np.zeros(1, "i4" if odd else "f4"), "sum"), ["float32", "int32"]),
            (lambda: gs.allreduce(1.0, "max" if odd else "sum"), ["sum", "max"]),
            (lambda: gs.allreduce([1.0] * (1 + odd)), ["value"]),
            (lambda: gs.broadcast(1, int(odd)), ["root 0", "root 1"]),
            (lambda: gs.allgather(np.zeros((1, 2 + odd))), ["[?,2]", "[?,3]"]),
            (lambda: gs.barrier() if odd else gs.allreduce(1.0), ["barrier", "allreduce"]),
            (lambda: gs.barrier("b" if odd else "a"), ["'a'", "'b'"]),
        ]:
            with self.assertRaises(gs.MismatchError) as caught:
                call()
            for text in [*sides, "worker 1:", "conformance_test.py:"]:
                self.assertIn(text, str(caught.exception))
            self.assertEqual(gs.allreduce(1, "sum"), gs.size())

    def test_a_mismatch_in_a_run_wakes_its_other_ops(self):
        fed, step = tf.placeholder(tf.float32), tf.placeholder(tf.float32, [])
        ops = [gs.allreduce(step * i) for i in range(8)] + [gs.allreduce(fed, name="loss")]
        with tf.Session(config=support.threads(2)) as sess:
            for number in range(10):
                with self.assertRaisesRegex(tf.errors.InvalidArgumentError, 'allreduce "loss"'):
                    sess.run(ops, {fed: np.zeros(1 + gs.rank()), step: -1})
                self.assertClose(sess.run(ops, {fed: 0, step: number})[:8], np.arange(8) * number)

    def test_a_finished_worker_stops_the_others(self):
        total = gs.allreduce(tf.ones([100000]))
        with tf.Session() as sess:
            sess.run(total)
            if gs.rank() == 1:
                return
            with self.assertRaisesRegex(tf.errors.OutOfRangeError, "worker 1 finished"):
                sess.run(total)
        with self.assertRaisesRegex(gs.PeerFinishedError, "worker 1 finished"):
            gs.barrier()

    def test_waiting_takes_almost_no_cpu(self):
        gs.barrier()
        before = time.process_time()
        time.sleep(1.5 * gs.is_chief())
        gs.barrier()
        self.assertLess(time.process_time() - before, 0.3)

    def test_a_timeout_names_who_is_awaited(self):
        if gs.rank() == 1:
            time.sleep(1.5)
            with self.assertRaisesRegex(gs.PeerFailedError, "gave up"):
                gs.barrier("late")
                gs.barrier("later")
        else:
            with self.assertRaisesRegex(gs.Error, 'worker 1 to join worker . in barrier "late"'):
                gs.barrier("late", timeout_secs=0.5)


@support.everywhere(workers=1)
class LocalTest(Conformance, support.TestCase):
    backend = "local"


@support.everywhere(workers=2)
class ShmPairTest(ManyWorkers, support.TestCase):
    backend = "shm"


@support.slow
@support.everywhere(workers=3)
class ShmTest(ManyWorkers, support.TestCase):
    backend = "shm"


class WithoutKernel(ManyWorkers):
    backend = "shm"

    def setUp(self):
        super().setUp()
        with mock.patch.dict(os.environ, GRAPHSYNC_KERNEL="0"):
            support.rejoin()


@support.everywhere(workers=2)
class NumpyPairTest(WithoutKernel, support.TestCase):
    pass


@support.slow
@support.everywhere(workers=3)
class NumpyTest(WithoutKernel, support.TestCase):
    pass


@support.slow
@support.everywhere(workers=3, backend="mpi")
class MpiTest(ManyWorkers, support.TestCase):
    backend = "mpi"


@support.slow
@support.everywhere(workers=3, backend="grpc", mpi=False)
class GrpcTest(ManyWorkers, support.TestCase):
    backend = "grpc"


@support.slow
@support.everywhere(workers=3)
class GpuGraphTest(ManyWorkers, support.TestCase):
    """The graphs that are built for GPUs. Here the Sessions find none, and place them on CPUs."""

    backend = "nccl"

    def setUp(self):
        super().setUp()
        found = gpus.Gpus("", None, None)
        self.enter_context(mock.patch.object(gpus, "usable", return_value=found))
        self.enter_context(mock.patch.object(libnccl, "version", return_value=(2, 30, 0)))
        support.rejoin()


if __name__ == "__main__":
    testing.main()
