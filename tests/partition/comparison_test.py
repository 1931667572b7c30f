"""A plan is trusted only once it has been compared with the whole step, and has been verified."""

from unittest import mock

import architectures
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.auto.records import Refusal
from graphsync.auto.running import Way
from graphsync.partition import candidates, layouts, rules, verify
from graphsync.partition import plan as planning
from graphsync.partition.inference.assumptions import History
from graphsync.partition.program import Compute, Relayout
from graphsync.partition.step import step as steps
from partition import splitting


def cumsum_that_treats_rows_apart():
    right = rules.RULES["Cumsum"]
    return mock.patch.dict(rules.RULES, Cumsum=lambda op: right(op)._replace(whole=()))


class ComparisonTest(splitting.Case):
    def setUp(self):
        super().setUp()
        self.x, self.level = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [])
        self.hidden = self.x @ architectures.variable("w", 4, 4)

    def train(self, result, levels, rows=None):
        """Every loss and every variable must be the plain Session's."""
        loss = tf.reduce_mean(tf.sin(result))
        step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        numbers = np.random.RandomState(0)
        batches = [
            {self.x: numbers.normal(size=(6, 4)) if rows is None else rows, self.level: level}
            for level in levels
        ]
        plain = self.enter_context(tf.Session(config=splitting.config(optimizes=False)))
        with splitting.Job(3, compares=True) as job:
            plain.run(splitting.initializers())
            job.run_alone([], None, splitting.initializers())
            values = list(map(tf.convert_to_tensor, tf.global_variables()))
            for feeds in batches:
                self.assertClose(job.run([loss], feeds, [step]), plain.run([loss, step], feeds)[:1])
                self.assertClose(job.run_alone(values), plain.run(values))
        return job.ways, job.kinds[0].record

    def test_a_wrong_plan_never_writes_and_its_op_is_named(self):
        with cumsum_that_treats_rows_apart():
            ways, record = self.train(tf.cumsum(self.hidden, name="mixing"), [0, 0, 0])
        self.assertEqual((set(ways), record.refusal), ({Way.WHOLE}, Refusal.DIFFERS))
        line = support.line_of(__file__, 'name="mixing"')
        self.assertRegex(record.reason, rf"^mixing \(Cumsum\) differs when .* \({line}\)$")

    @parameterized.parameters(False, True)
    def test_a_new_branch_is_compared_before_it_writes(self, v2):
        self.use_v2(v2)
        result = tf.cond(self.level > 0, lambda: tf.cumsum(self.hidden), lambda: 2 * self.hidden)
        with cumsum_that_treats_rows_apart():
            ways, record = self.train(result, [-1, -1, -1, 1, -1])
        self.assertEqual(ways[2:], [Way.SPLIT, Way.WHOLE, Way.WHOLE])
        line = support.line_of(__file__, "result = tf.cond")
        self.assertRegex(record.reason, rf"^cond.* differs when .* \({line}\)$")

    def test_each_branch_is_compared_once(self):
        result = tf.cond(self.level > 0, lambda: tf.cumsum(self.hidden), lambda: 2 * self.hidden)
        ways, record = self.train(result, [-1, -1, 1, 1, -1, 1])
        self.assertEqual((record.compared_runs, ways[3:]), (2, [Way.SPLIT] * 3))

    @parameterized.parameters(range(4))
    def test_a_kink_or_a_tie_is_no_difference(self, seed):
        """With equal rows, what is centred is nothing but rounding, and that is magnified."""
        centred = self.hidden - tf.reduce_mean(self.hidden / 7, 0) * 7
        chosen = tf.one_hot(tf.argmax(centred, 1), 4)
        result = tf.nn.relu(centred) + (chosen + tf.sign(centred)) * self.hidden
        rows = np.tile(np.random.RandomState(seed).normal(size=(1, 4)), [6, 1])
        ways, record = self.train(result, [0], rows)
        self.assertEqual((ways, record.reason), ([Way.SET_UP], ""))

    def test_a_difference_that_cannot_be_searched_yet_is_not_trusted(self):
        with cumsum_that_treats_rows_apart(), splitting.Job(2, compares=True) as job:
            job.wishes = job.wishes._replace(may_search=lambda: False)
            job.run_alone([], None, splitting.initializers())
            summed = tf.cumsum(self.hidden)
            for _ in range(2):
                job.run([summed], {self.x: np.ones((4, 4))})
        self.assertEqual((job.ways, job.faults), ([Way.WHOLE] * 2, []))

    def test_a_step_with_no_rows_says_so(self):
        edges = tf.sparse_placeholder(tf.float32)
        features = tf.sparse_tensor_dense_matmul(edges, architectures.variable("v", 5, 4))
        parts = edges.indices, edges.values, edges.dense_shape
        feeds = dict(zip(parts, ([[0, 1], [2, 3], [4, 4]], [1.0, 2.0, 3.0], [5, 5])))
        job = splitting.compare([tf.reduce_sum(features @ tf.ones([4, 400]))], [feeds], 2)
        self.assertEqual(job.reasons, ["none of its work is done row by row"])


def _is_write(instruction):
    return isinstance(instruction, Compute) and instruction.node.type == "ApplyGradientDescent"


def without_collectives(instructions):
    return [each for each in instructions if not isinstance(each, Relayout)]


def without_the_write(instructions):
    return [each for each in instructions if not _is_write(each)]


def with_the_write_twice(instructions):
    return [*instructions, *filter(_is_write, instructions)]


def with_a_write_of_partial_sums(instructions):
    def changed(write):
        return write._replace(
            candidate=write.candidate._replace(inputs=[*write.candidate.inputs[:2], layouts.SUM])
        )

    return [changed(each) if _is_write(each) else each for each in instructions]


def with_a_draw_on_every_worker(instructions):
    def changed(each):
        if not isinstance(each, Compute) or each.node.type != "RandomUniform":
            return [each]
        whole = candidates.Candidate(each.candidate.inputs, [layouts.REPLICATED])
        return [each._replace(candidate=whole), Relayout(each.node.outputs[0], *to_the_chief)]

    to_the_chief = layouts.REPLICATED, layouts.ON_CHIEF
    return [new for each in instructions for new in changed(each)]


class VerifierTest(splitting.Case):
    def plan(self):
        x = tf.placeholder(tf.float32, [None, 4])
        hidden = tf.nn.dropout(x @ architectures.variable("w", 4, 4), rate=0.5, seed=1)
        update = tf.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(hidden))
        step = steps.read(steps.Request(tf.get_default_graph(), [], [update], [x], {}))
        return planning.make(step, {x.name: np.ones((6, 4), np.float32)}, History())

    @parameterized.parameters(
        (without_collectives, "lacks"),
        (without_the_write, "runs 0 times"),
        (with_the_write_twice, "runs 2 times"),
        (with_a_write_of_partial_sums, "would write different values"),
        (with_a_draw_on_every_worker, "would draw differently"),
    )
    def test_a_wrong_program_is_refused(self, change, message):
        plan = self.plan()
        program = plan.program._replace(instructions=change(plan.program.instructions))
        with self.assertRaisesRegex(verify.PlannerError, message):
            verify.verify(program, plan.schedule)

    def test_a_write_that_does_not_wait_is_refused(self):
        plan = self.plan()
        with self.assertRaisesRegex(verify.PlannerError, "evades the gate"):
            verify.verify(plan.program, plan.schedule._replace(gated=()))


if __name__ == "__main__":
    testing.main()
