"""What pairs with what: the right values, or a refusal that says which name to add."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import testing
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer
# Each gives a value of its own, from a line of its own.
LINES = [
    lambda reduce, value: reduce(value),
    lambda reduce, value: reduce(value),
    lambda reduce, value: reduce(value),
    lambda reduce, value: reduce(value),
]


def in_threads(*functions):
    """Their results or errors. The workers start them in opposite orders."""
    outcomes = [None] * len(functions)

    def work(index):
        try:
            outcomes[index] = functions[index]()
        except (gs.Error, tf.errors.OpError) as error:
            outcomes[index] = error

    threads = [
        threading.Thread(target=work, args=(i,), name=f"job {i}") for i in range(len(functions))
    ]
    for thread in threads[:: 1 - 2 * gs.rank()]:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


class RandomProgramsTest(support.TestCase):
    def build(self, common, own):
        """Some sums in some graphs. Each worker builds them in an order of its own."""
        count, graphs = common.randint(2, 4), [tf.Graph() for _ in range(common.randint(1, 2))]
        homes = [common.choice(graphs) for _ in range(count)]
        told_by = common.choice(["name", "scope", "line", "tensor", "source", "built before"])
        api, op = common.choice([gs, gs, hvd]), common.choice(["sum", "max"])
        order = own.sample(range(count), count) if common.random() < 0.8 else range(count)
        sources, totals = {}, {}
        for i in range(count):
            with homes[i].as_default():
                if own.random() < 0.3 and api is gs:
                    tf.identity(tf.placeholder_with_default(0.0, []), name="spare")
                names = {"source": "abcd"[i]} if told_by != "built before" else {told_by: "fed"}
                start = tf.constant(10.0**i * (gs.rank() + 1), name="start")
                sources[i] = tf.placeholder_with_default(start, [], name=names.get(told_by, "fed"))
        for i in order:

            def reduce(value, name="abcd"[i] if told_by == "name" else None):
                if api is gs:
                    return gs.allreduce(value, op, name=name)
                return hvd.allreduce(value, op={"sum": hvd.Sum, "max": hvd.Max}[op], name=name)

            with homes[i].as_default(), tf.name_scope("abcd"[i] if told_by == "scope" else ""):
                value = sources[i]
                if told_by in ("tensor", "scope", "source", "line"):
                    value = tf.identity(value, name="abcd"[i] if told_by == "tensor" else "value")
                totals[i] = LINES[i if told_by == "line" else 0](reduce, value)
        is_named = told_by == "name" or (api is hvd and told_by in ("scope", "tensor"))
        is_in_order = len(set(map(tuple, gs.allgather_object(list(order))))) == 1
        return totals, {"sum": 3, "max": 2}[op], is_named or is_in_order

    @multiprocess(deadlock_secs=0.3, timeout_secs=300)
    def test_only_right_values_or_a_refusal(self):
        outcomes = set()
        for seed in range(60):
            own = random.Random(f"{seed} {gs.rank()}")
            totals, factor, must_run = self.build(random.Random(seed), own)
            for graph in dict.fromkeys(totals[i].graph for i in sorted(totals)):
                fetches = {i: total for i, total in totals.items() if total.graph is graph}
                with gs.Session(support.threads(own.choice([1, 4])), graph) as sess:
                    try:
                        results = sess.run(fetches)
                    except (gs.MismatchError, gs.DeadlockError) as error:
                        self.assertFalse(must_run, f"seed {seed}: {error}")
                        self.assertIn("name", str(error))
                        results = None
                if results is not None:
                    self.assertEqual(results, {i: factor * 10.0**i for i in fetches}, str(seed))
                outcomes.add(results is None)
                if any(gs.allgather_object(results is None)):
                    break
            support.rejoin(deadlock_secs=0.3)  # The workers' counts of graphs start again.
        self.assertEqual(outcomes, {False, True})


@support.everywhere(workers=2)
class OpsTest(support.TestCase):
    def test_what_differs_on_purpose_still_runs(self):
        """Other lines, spare ops, and a one-hot sum. Once examined, it takes the native path."""
        value = tf.placeholder_with_default(gs.rank() + 1.0, [])
        if gs.is_chief():
            tf.negative(value)
            first = gs.allreduce(value, "sum")
        else:
            first = gs.allreduce(value * 1, "sum")
        shifted = [gs.allreduce(tf.negative(value), "sum") for _ in range(4)]
        one_hot = [gs.allreduce(value if r == gs.rank() else tf.zeros([]), "sum") for r in (0, 1)]
        with gs.Session() as sess:
            self.assertEqual(sess.run([first, *shifted, *one_hot]), [3, -3, -3, -3, -3, 1, 2])
            hints = [op.record.hint for op in sess.graph._graphsync.ops]
        self.assertEqual(*gs.allgather_object(hints))

    def test_the_stand_in_pairs_by_tensor_name(self):
        values = {"loss": 10.0 + gs.rank(), "accuracy": 0.5 * gs.rank()}
        order = sorted(values, reverse=bool(gs.rank()))
        means = {name: hvd.allreduce(tf.constant(values[name], name=name)) for name in order}
        with tf.Session() as sess:
            self.assertEqual(sess.run(means), {"loss": 10.5, "accuracy": 0.25})

    def test_the_stand_in_keeps_two_graphs_apart_by_their_scopes(self):
        def prepare(scope, slope):
            with tf.Graph().as_default(), tf.name_scope(scope):
                w = tf.Variable(0.0)
                train = hvd.DistributedOptimizer(SGD(1.0)).minimize(w * slope * (gs.rank() + 1))
                sess = tf.Session()
                sess.run(w.initializer)
            return lambda: [sess.run(train) for _ in range(30)] and sess.run(w)

        self.assertEqual(in_threads(prepare("tower_1", 2.0), prepare("tower_2", 20.0)), [-90, -900])

    def test_one_name_in_two_graphs_that_run_in_different_orders(self):
        runs = []
        for value in (1.0, 10.0):
            with tf.Graph().as_default():
                runs.append((gs.Session(), gs.allreduce(tf.constant(value), "sum", name="loss")))
        sess, total = runs[gs.rank()]
        self.assertRaisesRegex(gs.MismatchError, "name= of its own", sess.run, total)
        self.assertEqual([sess.run(total) for sess, total in runs], [2, 20])

    def test_three_threads_on_one_train_op(self):
        w = tf.Variable(0.0)
        train = gs.DistributedOptimizer(SGD(1.0)).minimize(w * 1.0)
        with gs.Session(support.threads(4)) as sess:
            gs.initialize(sess)
            time.sleep(0.5 * gs.rank())
            outcomes = in_threads(*[lambda: sess.run(train)] * 3)
        self.assertRegex(str(outcomes), "twice at once.*one thread")

    def test_immediate_calls_from_two_threads(self):
        started = threading.Barrier(2)

        def call(index):
            started.wait()
            if index != gs.rank():
                return time.sleep(1)
            return gs.allreduce(10.0**index)

        outcome = in_threads(lambda: call(0), lambda: call(1))[gs.rank()]
        self.assertRegex(str(outcome), "(?s)different threads.*job 0.*job 1")
        with ThreadPoolExecutor(1, f"pool of {gs.rank()}") as pool:
            self.assertEqual(pool.submit(gs.allreduce, 1, "sum").result(), 2)

    def test_an_imported_graph_gets_the_advice_everywhere(self):
        w = tf.Variable(0.0)
        train = gs.DistributedOptimizer(SGD(1.0)).minimize(w * 1.0)
        if gs.is_chief():
            tf.train.export_meta_graph(f"{self.shared_dir}/model.meta")
        gs.barrier()
        with tf.Graph().as_default(), tf.Session() as sess:
            tf.train.import_meta_graph(f"{self.shared_dir}/model.meta")
            sess.run(tf.global_variables_initializer())
            self.assertRaisesRegex(
                tf.errors.OpError, "build the train op anew", sess.run, train.name
            )
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train)
            self.assertEqual(sess.run(w), -1)

    def test_op_determinism(self):
        if not hasattr(tf.config.experimental, "enable_op_determinism"):
            self.skipTest("this TensorFlow has no such switch")
        from tensorflow.python.framework import config

        config.enable_op_determinism()
        self.addCleanup(config.disable_op_determinism)
        results = [gs.allreduce(tf.ones([100000]), "sum")[0], gs.allreduce(tf.constant(1), "max")]
        with gs.Session() as sess:
            self.assertEqual(sess.run(results), [2, 1])


class RetriesTest(support.TestCase):
    @parameterized.parameters("the peer is late", "it is slow itself")
    @multiprocess()
    def test_a_run_that_times_out_on_one_worker(self, cause):
        step, delay = tf.placeholder(tf.float32, []), tf.placeholder_with_default(0.0, [])
        slow = tf.py_func(
            lambda value, secs: time.sleep(float(secs)) or value, [step, delay], tf.float32
        )
        total, limit = gs.allreduce(slow, "sum"), tf.RunOptions(timeout_in_ms=100)
        with tf.Session() as sess:
            sess.run(total, {step: 0})
            if gs.is_chief():
                with self.assertRaises(tf.errors.DeadlineExceededError):
                    sess.run(total, {step: 1, delay: 0.5 * (cause == "it is slow itself")}, limit)
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "failed or timed out"):
                if not gs.is_chief():
                    time.sleep(0.5 * (cause == "the peer is late"))
                    self.assertEqual(sess.run(total, {step: 1}), 2)
                sess.run(total, {step: 1 + gs.rank()})

    @multiprocess()
    def test_a_run_that_fails_everywhere_or_before_its_collective_may_be_repeated(self):
        fed = tf.placeholder(tf.float32, [])
        before = gs.allreduce(tf.check_numerics(fed, "before"), "sum")
        after = tf.check_numerics(gs.allreduce(fed, "sum"), "after")
        with tf.Session() as sess:
            for fetch in [after] + [before] * gs.rank():
                self.assertRaises(tf.errors.InvalidArgumentError, sess.run, fetch, {fed: np.nan})
            self.assertEqual(sess.run([before, after], {fed: 1}), [2, 2])


class DatasetsTest(support.TestCase):
    def summed(self, **options):
        dataset = tf.data.Dataset.range(200).map(lambda n: gs.allreduce(n, "sum"), **options)
        return tf.data.make_initializable_iterator(dataset.prefetch(2 + 3 * gs.rank()))

    @multiprocess()
    def test_a_parallel_map_is_refused(self):
        self.assertRaisesRegex(
            ValueError, "Drop num_parallel_calls", self.summed, num_parallel_calls=4
        )

    @multiprocess(timeout_secs=30)
    def test_a_barrier_after_reading_only_some_elements(self):
        iterator = self.summed()
        element = iterator.get_next()
        with tf.Session() as sess:
            sess.run(iterator.initializer)
            self.assertEqual([sess.run(element) for _ in range(5)], [0, 2, 4, 6, 8])
            time.sleep(0.3)
        gs.barrier()

    @multiprocess(deadlock_secs=1, timeout_secs=30)
    def test_starting_again_never_pairs_different_elements(self):
        iterator = self.summed()
        element = iterator.get_next()
        with gs.Session() as sess, contextlib.suppress(tf.errors.OpError):
            for _ in range(3):
                sess.run(iterator.initializer)
                for number in range(5):
                    self.assertEqual(sess.run(element), 2 * number)
                time.sleep(0.2)
        gs.shutdown()


@support.everywhere(workers=2)
class VariablesTest(support.TestCase):
    def test_a_spare_unnamed_variable(self):
        for collection in (tf.GraphKeys.LOCAL_VARIABLES, tf.GraphKeys.GLOBAL_VARIABLES):
            with tf.Graph().as_default(), gs.Session() as sess:
                if gs.rank() == 1:
                    tf.Variable(-1.0, collections=[collection])
                first = tf.Variable(1.0 + gs.rank())
                second = tf.Variable(5.0 + gs.rank())
                gs.initialize(sess)
                self.assertEqual(sess.run([first, second]), [1, 5])

    def test_unnamed_variables_in_opposite_orders(self):
        makers = [
            lambda: tf.Variable(1.0),
            lambda: tf.Variable(2.0),
        ]
        for make in makers[:: 1 - 2 * gs.rank()]:
            make()
        with gs.Session() as sess:
            self.assertRaisesRegex(gs.MismatchError, "Variable_1.*name=", gs.initialize, sess)


if __name__ == "__main__":
    testing.main()
