"""When --auto splits a step, and what it says of that, on a clock that the test moves."""

import random

import support
from absl.testing import parameterized

from graphsync import testing
from graphsync.auto import report
from graphsync.auto.policy import Budget, Extent, Policy
from graphsync.auto.records import Record, Refusal

SMALL = Extent(ops=500, variable_bytes=1 << 20)


class Simulation:
    """A script that repeats one step. A set-up costs all that the policy has allowed for."""

    def __init__(self, whole, split, sharded=None, extent=SMALL):
        self.now = self.plain_secs = 0.0
        self.policy = Policy(Budget(lambda: self.now), workers=2)
        self.set_ups = set()
        self._whole, self._split, self._sharded, self._extent = whole, split, sharded, extent

    def step(self):
        policy, secs = self.policy, self._whole
        if not policy.is_splitting:
            policy.note_whole(secs, lambda: self._extent)
        elif policy.is_sharding in self.set_ups:
            secs = self._sharded if policy.is_sharding else self._split
            policy.note_split(secs, False, shardable_elements=1 << 20 if self._sharded else 0)
        elif policy.may_set_up():
            secs = policy.setup_secs
            self.set_ups.add(policy.is_sharding)
            policy.note_split(secs, True)
        else:
            policy.note_unsplit(secs)
        self.now += secs
        self.plain_secs += self._whole

    def run(self, secs):
        """Until the plain script would have taken so long. Returns the time against that."""
        while self.plain_secs < secs:
            self.step()
        return self.now / self.plain_secs


class PolicyTest(support.TestCase):
    def test_a_gain_is_kept(self):
        self.assertLess(Simulation(0.2, 0.1).run(60), 0.55)

    def test_even_when_told_to_split_a_large_evaluation_is_planned_only_once_it_pays(self):
        policy, large = Policy(Budget(), workers=2), Extent(40_000, 1 << 20)
        self.assertTrue(policy.is_worth_forcing(large, is_training=True))
        self.assertTrue(policy.is_worth_forcing(SMALL, is_training=False))
        for is_worth_it in (False, True):
            for _ in range(30):
                policy.note_whole(1.0, lambda: large)
            self.assertEqual(policy.is_worth_forcing(large, is_training=False), is_worth_it)

    def test_a_search_that_costs_too_much_waits_until_the_job_is_older(self):
        simulation = Simulation(0.2, 0.1)
        policy = simulation.policy
        while not policy.is_splitting:
            simulation.step()
        self.assertEqual((policy.may_search(0.1), policy.may_search(1.0)), (True, False))
        self.assertEqual(simulation.run(100), 1)
        self.assertLess(simulation.run(1000), 0.6)

    def test_a_short_step_is_never_planned(self):
        simulation = Simulation(0.001, 0.0005)
        simulation.run(5)
        self.assertEmpty(simulation.set_ups)

    def test_a_plan_waits_until_it_can_pay(self):
        simulation = Simulation(1.0, 0.5, extent=Extent(100_000, 1 << 20))
        self.assertEqual(simulation.run(60), 1)
        self.assertLess(simulation.run(10_000), 0.6)

    @parameterized.parameters((0.08, True), (0.12, False))
    def test_sharding_is_kept_if_it_is_faster(self, sharded, is_kept):
        simulation = Simulation(0.2, 0.1, sharded)
        simulation.run(60)
        self.assertIn(True, simulation.set_ups)
        self.assertEqual(simulation.policy.is_sharding, is_kept)

    def test_no_run_of_a_minute_or_more_loses_five_percent(self):
        """Where a split step takes between half and three times as long as a whole one."""
        choices = random.Random(0)
        for _ in range(300):
            whole = 10 ** choices.uniform(-1.7, 0.7)
            split, sharded = (whole * 10 ** choices.uniform(-0.3, 0.47) for _ in range(2))
            extent = Extent(int(10 ** choices.uniform(1, 5)), int(10 ** choices.uniform(3, 9)))
            simulation = Simulation(whole, split, sharded, extent)
            for secs in (60, 90, 150, 400, 1000):
                self.assertLess(simulation.run(secs), 1.05, (secs, whole, split, sharded, extent))


class ReportTest(support.TestCase):
    def lines(self, simulation, between_secs=0.0, **fields):
        simulation.run(10)
        record = Record(simulation.policy)
        vars(record).update(line="train.py:9", runs=50, secs=10.0, **fields)
        return list(report.lines([record], 2, between_secs))

    def test_a_gain_and_what_holds_it_back(self):
        fields = {"split_runs": 44, "split_secs": 5.0, "input_secs": 1.0, "share": 0.97}
        self.assertEqual(
            self.lines(Simulation(0.2, 0.1), 10 / 3, obstacles=["Qr mixes the rows"], **fields),
            [
                "train.py:9: 44 of 50 runs were split over 2 workers, 97% of the work in each, "
                "at 2.00 times the chief's speed alone",
                "  held back: Qr mixes the rows; the input pipeline takes 20% of a step",
                "  held back: Python between the steps takes 25% of the time",
            ],
        )

    def test_a_loss(self):
        (line,) = self.lines(Simulation(0.1, 0.125), split_runs=5, split_secs=0.6)
        self.assertEndsWith(line, "at 0.80 times the chief's speed alone, which does not pay")

    def test_a_reason_comes_before_the_clock(self):
        (line,) = self.lines(Simulation(0.001, 0.001), reason="none of its inputs has rows")
        self.assertEndsWith(line, "alone, as none of its inputs has rows")
        (line,) = self.lines(Simulation(0.001, 0.001))
        self.assertEndsWith(line, "alone, as 1 ms is too short to split")

    def test_a_step_that_was_refused_is_not_said_to_have_run_alone(self):
        self.assertEmpty(self.lines(Simulation(0.001, 0.001), was_refused=True))

    def test_a_difference_is_reported_however_short_the_step(self):
        long, short = (Record(Simulation(1, 1).policy) for _ in range(2))
        long.secs, short.refusal, short.reason = 100.0, Refusal.DIFFERS, "a differs"
        self.assertEndsWith(list(report.lines([long, short], 2, 0.0))[-1], "as a differs")


if __name__ == "__main__":
    testing.main()
