"""Steps that are cut to fit in memory, against the steps themselves."""

import functools
from unittest import mock

import architectures
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized
from architectures import variable

from graphsync import testing
from graphsync.auto import fitting, loading
from graphsync.auto.fitting import DoesNotFit, Fitter, Graphs, Variant
from graphsync.auto.room import Reading
from graphsync.auto.watching import Watch
from graphsync.partition import rules
from graphsync.partition.memory import footprint
from graphsync.partition.memory.search import Search
from graphsync.partition.memory.segments import Room
from graphsync.partition.plan import Options
from graphsync.partition.step.step import Form, Request
from partition import cutting, fuzzing, splitting
from partition.models_test import MODELS

SGD = tf.train.GradientDescentOptimizer


def layers(x, depth, name="w"):
    width = int(x.shape[-1])
    for number in range(depth):
        x = tf.tanh(x @ variable(f"{name}{number}", width, width))
    return x


def perceptron(rows=64, depth=8, width=32):
    x = tf.placeholder(tf.float32, [None, width])
    return layers(x, depth), {x: np.random.RandomState(0).normal(size=[rows, width]).astype("f4")}


def masked_mean():
    y, feeds = perceptron()
    mask = tf.placeholder(tf.float32, [None, 1])
    feeds[mask] = (np.arange(64) % 5 == 0).astype("f4")[:, None]
    return tf.reduce_sum(y * y * mask) / tf.reduce_sum(mask), feeds


def contrastive():
    y, feeds = perceptron(rows=128, width=64, depth=2)
    y = layers(y[:, :16], 12, "narrow")
    other = layers(next(iter(feeds))[:, -16:], 12, "other")
    scores = tf.matmul(y[:, :4], other[:, :4], transpose_b=True)
    return tf.losses.sparse_softmax_cross_entropy(tf.range(tf.shape(y)[0]), scores), feeds


def batch_norm():
    y, feeds = perceptron(depth=1)
    for number in range(6):
        scale, offset = (variable(f"{name}{number}", 32) for name in ("scale", "offset"))
        y = layers(y, 2, f"block{number}_")[:, None, None]
        y = tf.nn.fused_batch_norm(y, scale + 1, offset)[0][:, 0, 0]
    return tf.reduce_mean(y**3), feeds


def one_row():
    x = tf.placeholder(tf.float32, [1, 4096])
    y = x
    for number in range(24):
        y = tf.nn.dropout(tf.tanh(y * variable(f"w{number}", 1) + y), rate=0.1, seed=number + 1)
    return tf.reduce_mean(y * y), {x: np.random.RandomState(0).normal(size=[1, 4096]).astype("f4")}


def one_sequence():
    loss, feeds = architectures.dynamic_lstm(16)
    found = feeds(np.random.RandomState(0), 1, 400)
    return loss, {fed: np.asarray(value, np.int32) for fed, value in found.items()}


def fitter_for(loss, train, feeds, workers=1):
    request = Request(loss.graph, [loss], [train], list(feeds), {})
    return Fitter(request, Options(least_skipping_draw=4), workers), splitting.arrays(feeds)


class Case(splitting.Case):
    def setUp(self):
        super().setUp()
        self.enter_context(cutting.even_small_tensors())

    def within(self, share, loss, train, feeds, size=1, batches=None, **options):
        """Trains with that share of the step's memory. Returns its `Record`."""
        fitter, inputs = fitter_for(loss, train, feeds)
        limit = splitting.FixedLimit(share * fitter.whole_bytes(inputs, footprint.CPU))
        options.update(cuts=Watch, limit=limit, least_skipping_draw=4)
        job = splitting.compare([loss], batches or [feeds] * 3, size, [train], **options)
        return job.kinds[0].record


class FittingTest(Case):
    @parameterized.parameters(
        (masked_mean, 1 / 2, 2, 0.01),
        (contrastive, 2 / 3, 3, 0.45),
        (batch_norm, 3 / 4, 20, 0.6),
        (one_row, 1 / 3, 0, 0.8),
    )
    def test_it_takes_few_passes_and_repeats_little(self, model, share, passes, repeated):
        loss, feeds = model()
        (fitted,) = self.within(share, loss, SGD(0.1).minimize(loss), feeds).fitted
        self.assertLessEqual(fitted.passes, passes)
        self.assertLess(fitted.repeated_share, repeated)

    @parameterized.parameters(False, True)
    def test_a_loops_gradient_computes_its_activations_again(self, v2):
        self.use_v2(v2)
        loss, feeds = one_sequence()
        self.assertNotEmpty(self.within(0.72, loss, SGD(0.1).minimize(loss), feeds).fitted)

    def test_a_longer_batch_gets_more_parts_and_no_new_plan(self):
        y, feeds = perceptron(rows=256, width=16)
        ((x, rows),), loss = feeds.items(), tf.reduce_mean(y * y)
        batches = [{x: rows[:count]} for count in (96, 256, 96)]
        with mock.patch.object(loading, "Runner", wraps=loading.Runner) as made:
            record = self.within(1 / 4, loss, SGD(0.1).minimize(loss), feeds, batches=batches)
        (few, twice), (many, once) = sorted(record.fitted.items())
        self.assertEqual((twice, once), (2, 1))
        self.assertGreater(many.parts, 2 * few.parts)
        self.assertLessEqual(made.call_count, 4)

    def test_one_part_fewer_would_not_fit(self):
        y, feeds = perceptron(rows=256, width=16)
        loss = tf.reduce_mean(y * y)
        fitter, inputs = fitter_for(loss, SGD(0.1).minimize(loss), feeds)
        reading = Reading(footprint.CPU, fitter.whole_bytes(inputs, footprint.CPU) / 5, 0, 1)
        fit = fitter.search(inputs, reading, 0).fit
        self.assertLess(fit.repeated_share(fitter.search(inputs, reading, 0).sized.amounts), 0.01)
        self.assertGreater(fit.usage.device * fit.parts / (fit.parts - 1), reading.limit)

    def test_computing_again_leaves_room_for_the_gradients_of_earlier_parts(self):
        x = y = tf.placeholder(tf.float32, [None, 256, 256])
        for layer in range(32):
            y = tf.tanh(tf.tensordot(y, tf.get_variable(f"w{layer}", [256, 256]), 1))
        loss, gradient_bytes = tf.reduce_sum(y), 32 * 256 * 256 * 4
        feeds = {x: np.ones([2, 256, 256], np.float32)}
        fitter, inputs = fitter_for(loss, SGD(0.1).minimize(loss), feeds)
        graphs = Graphs(fitter.whole.step.request, Variant(Form.SPLIT), Options())
        amounts = graphs.sized(*graphs.find(inputs), footprint.CPU).amounts
        room = Room(1.6 * gradient_bytes)
        self.assertIsNotNone(Search(amounts, 1).attempt(2, room.device / 16, room))

    def test_on_a_card_kept_tensors_wait_on_the_host(self):
        loss, feeds = one_row()
        fitter, inputs = fitter_for(loss, SGD(0.1).minimize(loss), feeds)
        whole = fitter.whole_bytes(inputs, footprint.GPU)
        _, sized, fit = fitter.search(inputs, Reading(footprint.GPU, whole / 4, 0, 1), 0)
        self.assertGreater(fit.usage.host, whole / 2)
        self.assertLess(fit.repeated_share(sized.amounts), 0.01)

    def test_a_form_that_is_not_split_is_held_to_the_ideal_time_of_one_that_is(self):
        def candidate(name, has_parts, passes, ideal_secs, secs):
            search = mock.Mock(passes=passes, ideal_secs=ideal_secs)
            search.fastest.return_value.usage.secs = secs
            sized = mock.Mock(**{"amounts.graph.has_parts": has_parts})
            return mock.Mock(graphs=name, sized=sized, search=search)

        split = candidate("split", True, passes=100, ideal_secs=1.0, secs=2.0)
        whole = candidate("whole", False, passes=0, ideal_secs=4.0, secs=4.0)
        self.assertEqual(fitting._fastest(iter([split, whole]), Room(1), []).graphs, "split")

    def test_what_a_refusal_asks_for_is_enough(self):
        loss, feeds = one_row()
        fitter, inputs = fitter_for(loss, SGD(0.1).minimize(loss), feeds)
        with self.assertRaises(DoesNotFit) as caught:
            fitter.search(inputs, Reading(footprint.CPU, 20_000, 0, 1), 0)
        needed = caught.exception.smallest[0].usage.device
        self.assertLess(needed, fitter.whole_bytes(inputs, footprint.CPU) / 3)
        fit = fitter.search(inputs, Reading(footprint.CPU, needed, 0, 1), 0).fit
        self.assertLessEqual(fit.usage.device, needed)

    @parameterized.parameters(1, 2, 3, 5)
    def test_a_failed_allocation_costs_no_batch_and_writes_nothing(self, failing):
        y, feeds = perceptron(rows=256, width=16)
        count = tf.Variable(0.0)
        with tf.control_dependencies([count.assign_add(1)]):  # The rows wait for this write.
            loss = tf.reduce_mean(tf.nn.dropout(y, rate=0.5, seed=1) * (count + 0))
        calls, original = [], loading.Runner.run

        def run(*given):
            calls.append(None)
            if len(calls) == failing:
                raise tf.errors.ResourceExhaustedError(None, None, "OOM")
            return original(*given)

        train = SGD(0.1).minimize(loss, var_list=tf.trainable_variables()[:-1])
        with mock.patch.object(loading.Runner, "run", run):
            self.assertEqual(self.within(1 / 2, loss, train, feeds).allocation_failures, 1)

    def test_a_wrong_rule_is_found_and_the_step_is_then_not_split(self):
        y, feeds = perceptron(rows=1024, width=8, depth=24)
        loss = tf.reduce_mean(tf.cumsum(y) ** 2)
        wrong = rules.RULES["Tanh"]
        with mock.patch.dict(
            rules.RULES, Cumsum=lambda op: wrong(op._replace(inputs=op.inputs[:1]))
        ):
            with self.assertRaisesRegex(AssertionError, "changes with the number of parts"):
                with mock.patch.object(
                    splitting, "assert_close", wraps=splitting.assert_close
                ) as seen:
                    self.within(0.6, loss, SGD(0.01).minimize(loss), feeds)
        self.assertEqual(seen.call_count, 6)  # All the results were right.

    @parameterized.parameters((name, number % 2 == 0) for number, name in enumerate(MODELS))
    @support.slow
    def test_all_models_in_parts_and_shares(self, name, v2):
        self.use_v2(v2)
        loss, feeds = MODELS[name]()
        numbers, step = np.random.RandomState(0), architectures.training(loss)
        batches = [feeds(numbers, *shape) for shape in [(7, 4), (4, 5), (9, 5)]]
        options = {"cuts": cutting.at_random(3, True), "holding": cutting.SplittingAll}
        job = splitting.compare([loss], batches, 2, [step], optimizes=True, **options)
        self.assertGreater(job.kinds[0].record.split_variables, 0)


class RandomGraphsTest(support.TestCase):
    def check(self, seeds):
        outcomes = list(map(functools.partial(fuzzing.outcomes, is_cut=True), seeds))
        self.assertEqual([s for s, found in zip(seeds, outcomes) if fuzzing.FAILED in found], [])
        self.assertGreater(sum("  in parts" in found for found in outcomes), len(seeds) / 3)

    def test_a_few(self):
        self.check(range(12))

    @support.slow
    def test_more(self):
        self.check(range(12, 100))


if __name__ == "__main__":
    testing.main()
