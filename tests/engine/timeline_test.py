"""GRAPHSYNC_TIMELINE."""

import json
import os
from pathlib import Path
from unittest import mock

import support
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.engine import timeline

SCRIPT = """
import sys, time, numpy, graphsync as gs, tensorflow.compat.v1 as tf
gs.init(servers=sys.argv[1] == "True")
with tf.Graph().as_default(), gs.Session() as sess:
    total = gs.allreduce(tf.ones([100000]), name="loss")
    for delay in (0.2, 0.5, 0.5, 0):
        time.sleep(delay * gs.rank())
        sess.run(total)
gs.allreduce(numpy.ones(100000), name="loss")
time.sleep(0.5 * gs.rank())
"""


class TimelineTest(support.TestCase):
    @parameterized.parameters(False, True)
    @support.slow
    def test_one_trace_that_names_the_straggler(self, servers):
        path = Path(self.create_tempdir(), "new folder", "trace.json")
        command = support.mpirun(2, "-c", SCRIPT, str(servers))
        output = support.run(command, env={"GRAPHSYNC_TIMELINE": str(path)}).succeeded()
        self.assertEqual(output.count("The straggler is worker 1."), 1, output)
        slices = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
        self.assertCountEqual(
            [(e["pid"], e["name"].split(" (")[0]) for e in slices],
            [
                (p, f'{phase}: allreduce "loss"')
                for p in (1, 2)
                for phase in ("waiting", "moving data")
            ]
            * 5,
        )

    def test_overlapping_collectives_get_tracks_of_their_own(self):
        path = self.create_tempfile().full_path
        with self.assertLogs("graphsync") as logs:
            timeline.write(path, [[("a", 0, 2, 3), ("b", 1, 3, 4), ("c", 4, 5, 6)]])
        slices = [e for e in json.loads(Path(path).read_text())["traceEvents"] if e["ph"] == "X"]
        self.assertEqual([e["tid"] for e in slices], [1, 1, 2, 2, 1, 1])
        self.assertIn("waited 4.000 s, moved data for 3.000 s", logs.output[0])

    def test_neither_start_up_nor_jitter_makes_a_straggler(self):
        def events(rank, delays):
            waits = [max(0, delay * (1 - 2 * rank)) for delay in delays]
            return [("a", n, n + wait, n + 0.9) for n, wait in enumerate(waits)]

        for delays, is_named in [([9] + [0.01, -0.01] * 50, False), ([0.3] * 100, True)]:
            summary = timeline.summarize([events(rank, delays) for rank in range(2)])
            self.assertEqual("straggler is worker 1" in summary, is_named, summary)

    def test_a_path_that_cannot_be_written_fails_at_the_start(self):
        with mock.patch.dict(os.environ, GRAPHSYNC_TIMELINE=self.create_tempdir().full_path):
            self.assertRaisesRegex(
                gs.SetupError, "GRAPHSYNC_TIMELINE must name a file", timeline.wanted_path
            )


if __name__ == "__main__":
    testing.main()
