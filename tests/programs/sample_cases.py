"""Tests that pass, fail, skip and hang, for testing_test.py to run."""

import time

from absl.testing import parameterized

import graphsync as gs
from graphsync import testing


class SampleTest(testing.TestCase):
    def setUp(self):
        super().setUp()
        self.rank = gs.rank()

    @parameterized.named_parameters(("one", 1), ("two", 2))
    @testing.multiprocess
    def test_a_passes(self, value):
        self.assertEqual(gs.allreduce(value, "sum"), 2 * value)

    @testing.multiprocess()
    @parameterized.parameters([3])
    def test_b_passes(self, value):
        self.assertEqual(gs.allreduce(value + self.rank, "max"), 4)

    @testing.multiprocess()
    def test_c_skips(self):
        self.skipTest("no reason")

    @testing.multiprocess()
    def test_d_fails(self):
        self.assertEqual(self.rank, 0, "only on the second")
        gs.barrier()

    @testing.multiprocess(timeout_secs=2)
    def test_e_hangs(self):
        if self.rank:
            dawdle()
        gs.barrier()


def dawdle():
    time.sleep(300)


if __name__ == "__main__":
    testing.main()
