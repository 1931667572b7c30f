"""The stand-in for Horovod, against Horovod itself.

horovod_results.json holds what Horovod 0.28.1 computes for programs/horovod_script.py on two
ranks. Where Horovod is installed, a test checks that it still does.
"""

import importlib.util
import json
import unittest
from pathlib import Path

import support
import tensorflow.compat.v1 as tf

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import testing
from graphsync.runtime import api

SCRIPT = support.PROGRAMS / "horovod_script.py"
RECORDED = json.loads((support.ROOT / "tests" / "horovod_results.json").read_text())
needs_horovod = unittest.skipUnless(importlib.util.find_spec("horovod"), "needs Horovod")


class DifferentialTest(support.TestCase):
    def assertComputesAsRecorded(self, command):
        folder = Path(self.create_tempdir())
        support.run([*command, folder], 240).succeeded()
        for rank, recorded in enumerate(RECORDED):
            results = json.loads((folder / f"{rank}.json").read_text())
            self.assertEqual(set(results) | {"estimator"}, set(recorded))
            for key, result in results.items():
                with self.subTest(key, rank=rank):
                    tf.nest.assert_same_structure(result, recorded[key])
                    for ours, theirs in zip(
                        tf.nest.flatten(result), tf.nest.flatten(recorded[key])
                    ):
                        if isinstance(theirs, float):
                            self.assertClose(ours, theirs)
                        else:
                            self.assertEqual(ours, theirs)

    def test_the_stand_in(self):
        self.assertComputesAsRecorded(
            support.python("-m", "graphsync", "run", "-n", 2, "--as-horovod", SCRIPT)
        )

    @needs_horovod
    def test_horovod(self):
        self.assertComputesAsRecorded(support.mpirun(2, SCRIPT))

    @needs_horovod
    def test_signatures(self):
        support.run(support.python(support.PROGRAMS / "horovod_names.py")).succeeded()


class StandInTest(support.TestCase):
    def test_what_is_missing_says_what_to_use(self):
        for name, advice in [
            ("Adasum", "hvd.Average"),
            ("elastic", "--max-restarts"),
            ("x", "own API"),
        ]:
            self.assertRaisesRegex(NotImplementedError, f"no {name}.*{advice}", getattr, hvd, name)
            self.assertFalse(hasattr(hvd, name))
        self.assertRaisesRegex(NotImplementedError, "one group", hvd.allgather, 1, process_set=[0])
        self.assertRaisesRegex(ValueError, "only one", hvd.allreduce, 1, average=True, op=hvd.Sum)

    @testing.multiprocess()
    def test_it_can_start_again_with_fewer_ranks(self):
        gs.shutdown()
        api.forget()
        hvd.init()
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        hvd.init([rank])
        self.assertEqual(hvd.size(), 1)


if __name__ == "__main__":
    testing.main()
