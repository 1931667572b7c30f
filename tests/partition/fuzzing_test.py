"""Random graphs agree with plain TensorFlow, and would not if the planner had a fault."""

import os
from unittest import mock

import support
from absl.testing import parameterized

from graphsync import testing
from graphsync.auto import streams
from graphsync.partition import joins, layouts, rules, sizes, verify
from graphsync.partition.inference import facts
from graphsync.partition.lowering.numbers import Numbers
from graphsync.partition.step import branches, roles
from partition import fuzzing

SEEDS_IN_A_TEST = 20
COUNT = 300 if os.environ.get("GRAPHSYNC_SLOW_TESTS") else 60


def rule_with(op_type, change):
    right = rules.RULES[op_type]
    return mock.patch.dict(rules.RULES, {op_type: lambda op: change(right(op))})


def keeping_the_first_layout(self, layout, dims):
    if isinstance(layout, layouts.Split) and self.layout is layouts.REPLICATED:
        self.layout = layout
    return (
        layout
        if isinstance(layout, layouts.Split) and layout.axis == self.layout.axis
        else self.layout
    )


def dropping_unused_updates(*given, right=branches.prune):
    right(*given)
    return []


# Each with a seed that finds it.
FAULTS = {
    "a_cumsum_that_treats_rows_apart": (
        lambda: rule_with("Cumsum", lambda f: f._replace(whole=())),
        77,
    ),
    "a_mean_that_is_not_weighted": (lambda: rule_with("Mean", lambda f: f._replace(local={})), 176),
    "equal_lengths_in_all_branches": (lambda: mock.patch.object(facts._Join, "_compare"), 68),
    "one_layout_for_all_lengths": (
        lambda: mock.patch.object(joins.Join, "offer", keeping_the_first_layout),
        9,
    ),
    "pruning_that_drops_an_update": (
        lambda: mock.patch.object(branches, "prune", dropping_unused_updates),
        8,
    ),
    "shapes_of_a_workers_own_rows": (
        lambda: mock.patch.object(Numbers, "to_whole", lambda self, vector, *_: vector),
        0,
    ),
    "a_kernel_that_never_catches_up": (lambda: mock.patch.object(streams.Streams, "catch_up"), 396),
    "seeded_draws_on_every_worker": (
        lambda: mock.patch.object(roles, "is_seeded", lambda node: False),
        2,
    ),
    "a_sum_of_sizes_that_is_the_first": (
        lambda: mock.patch.object(
            sizes, "plus", lambda a, b: a + b if isinstance(a, int) and isinstance(b, int) else a
        ),
        66,
    ),
}


def finds(plant, seed):
    """By its numbers alone: the verifier and the comparison are off."""
    with plant(), mock.patch.object(verify, "verify"):
        try:
            fuzzing.check(seed, compares=False)
        except fuzzing.Unusable:
            return False
        except AssertionError as error:
            return "graphsync has a bug" not in str(error)
    return False


class RandomGraphsTest(support.TestCase):
    @parameterized.parameters(range(0, COUNT, SEEDS_IN_A_TEST))
    def test_they_agree(self, first):
        found = {seed: fuzzing.outcomes(seed)[0] for seed in range(first, first + SEEDS_IN_A_TEST)}
        self.assertEqual([seed for seed in found if found[seed] == fuzzing.FAILED], [])
        self.assertGreater(list(found.values()).count(fuzzing.SPLIT), SEEDS_IN_A_TEST * 0.6)

    @parameterized.parameters(2509, 2998, 9352, 13554)
    def test_one_that_has_found_a_fault_agrees(self, seed):
        self.assertIn(fuzzing.outcomes(seed)[0], [fuzzing.SPLIT, fuzzing.UNUSABLE])

    @parameterized.named_parameters((name, *fault) for name, fault in FAULTS.items())
    def test_a_planted_fault_is_found(self, plant, seed):
        self.assertTrue(finds(plant, seed))
        self.assertEqual(fuzzing.outcomes(seed)[0], fuzzing.SPLIT)


if __name__ == "__main__":
    testing.main()
