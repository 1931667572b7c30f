"""Plans for whole models, against the models themselves."""

import functools

import architectures
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.partition.memory import footprint, tasks
from partition import splitting

MODELS = {
    "convnet": architectures.convnet,
    "unrolled_lstm": architectures.unrolled_lstm,
    "dynamic_lstm": architectures.dynamic_lstm,
    "time_major_lstm": functools.partial(architectures.dynamic_lstm, time_major=True),
    "translator": architectures.translator,
    "transformer": architectures.transformer,
    "gan": architectures.gan,
    "word_vectors": architectures.word_vectors,
}


class ModelsTest(splitting.Case):
    def train(self, model, size=3):
        """Each plan is compared with the whole step too, which must find nothing."""
        loss, feeds = model()
        numbers, step = np.random.RandomState(0), architectures.training(loss)
        batches = [feeds(numbers, *shape) for shape in [(7, 4), (size + 1, 5), (5, 5), (6, 3)]]
        job = splitting.compare([loss], batches, size, [step], optimizes=True, compares=True)
        self.assertEqual(job.split_runs, len(batches) - bool(job.kinds[0].step.seeded_in_functions))
        self.assertGreater(min(plan.cost.product_share for plan in job.plans), 0.95)
        return job

    @parameterized.parameters(("convnet", False), ("dynamic_lstm", True), ("gan", False))
    def test_it_is_split_and_trains_as_one_process(self, name, v2):
        self.assertTrainsAsOneProcess(name, v2)

    @parameterized.parameters((name, number % 2 == 1) for number, name in enumerate(MODELS))
    @support.slow
    def test_all_models(self, name, v2):
        self.assertTrainsAsOneProcess(name, v2)

    @parameterized.parameters((name, number % 2 == 0) for number, name in enumerate(MODELS))
    @support.exhaustive
    def test_all_models_with_the_other_control_flow(self, name, v2):
        self.assertTrainsAsOneProcess(name, v2)

    def assertTrainsAsOneProcess(self, name, v2):
        self.use_v2(v2)
        job = self.train(MODELS[name])
        self.assertLen(job.plans, 1)
        self.assertEqual([each for each in job.lowered.collectives if each.step_id], [])

    @parameterized.parameters(False, True)
    @support.slow
    def test_seeded_dropout_in_a_loop(self, v2):
        self.use_v2(v2)
        self.train(functools.partial(architectures.dynamic_lstm, seed=1))

    def run_once(self, loss, step, feeds):
        job = self.enter_context(splitting.Job(2))
        job.run_alone([], None, splitting.initializers())
        job.run([loss], feeds, [step])
        return job

    def test_gradients_are_reduced_together_and_unseeded_masks_are_never_sent(self):
        loss, feeds = architectures.transformer(layers=2, seed=None)
        step = tf.train.AdamOptimizer().minimize(loss, var_list=tf.trainable_variables()[1:])
        job = self.run_once(loss, step, feeds(np.random, 6, 4))
        self.assertEqual([each.op for each in job.lowered.collectives], ["sum", "sum"])

    def test_a_sharded_update_waits_at_the_gate_and_so_nothing_is_copied(self):
        x, kernel = tf.placeholder(tf.float32, [None, 8]), architectures.variable("w", 8, 4)
        loss = tf.nn.l2_loss(x @ kernel)
        (plan,) = self.run_once(
            loss, tf.train.AdamOptimizer().minimize(loss), {x: np.ones((4, 8))}
        ).plans
        self.assertCountEqual(plan.shardable(), ["w/Adam", "w/Adam_1"])
        self.assertEmpty(plan.sharded().schedule.early)

    def test_the_cost_of_one_layer(self):
        x, kernel = tf.placeholder(tf.float32, [None, 100]), architectures.variable("w", 100, 10)
        loss = tf.nn.l2_loss(tf.tanh(x @ kernel))
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, gate_gradients=0)
        (plan,) = self.run_once(loss, step, {x: np.ones((64, 100))}).plans
        self.assertEqual(plan.cost.products, 2 * (2 * 64 * 100 * 10))
        self.assertEqual(plan.cost.product_share, 1)
        given = plan.sizes_in({x.name: np.ones((64, 100))})
        amounts = footprint.Amounts(tasks.build(plan), given, footprint.CPU)
        wire_bytes = sum(map(footprint.Footprint(amounts, 2, 1).wire_bytes, amounts.graph.tasks))
        # One of the two workers gets its rows, and both get the sums.
        self.assertEqual(wire_bytes, 4 * (32 * 100 / 2 + 100 * 10 + 1))

    @parameterized.parameters((50, 50), (10_000, 640))
    def test_a_sparse_gradient_is_taken_to_have_all_the_rows_that_it_can(self, rows, distinct):
        ids, table = tf.placeholder(tf.int32, [None, 10]), architectures.variable("t", rows, 100)
        loss = tf.nn.l2_loss(tf.tanh(tf.nn.embedding_lookup(table, ids)))
        step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        batch = np.arange(640, dtype=np.int32).reshape(64, 10) % rows
        (plan,) = self.run_once(loss, step, {ids: batch}).plans
        amounts = footprint.Amounts(
            tasks.build(plan), plan.sizes_in({ids.name: batch}), footprint.CPU
        )
        wire_bytes = sum(map(footprint.Footprint(amounts, 2, 1).wire_bytes, amounts.graph.tasks))
        self.assertBetween(wire_bytes / (4 * 100 * distinct), 1, 1.05)


if __name__ == "__main__":
    testing.main()
