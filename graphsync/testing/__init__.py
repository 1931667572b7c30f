"""absltest methods that run in real processes.

class ReduceTest(graphsync.testing.TestCase):
    @graphsync.testing.multiprocess(workers=3)
    def test_sum(self):
        self.assertEqual(graphsync.allreduce(graphsync.rank(), "sum"), 3)
"""

from absl.testing.absltest import main

from graphsync.testing.case import TestCase, multiprocess

__all__ = ["TestCase", "main", "multiprocess"]
