"""How jobs start and end under mpirun, and alone."""

import os
import re
import time
from unittest import mock

import support
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.transport import segment, shm


class EndingTest(support.TestCase):
    @parameterized.parameters(
        ("raise, with a thread", r"(?s)Traceback.*worker 1 raised KeyError: 'the cause'"),
        ("exit", "worker 1 exited with 1"),
        ("return 3", "worker 1 exited with 3"),
        ("kill", r"rank 1 |PID \d+"),
        ("abort", "worker 1 aborted the job: out of coffee"),
    )
    @support.slow
    def test_a_failure_ends_the_job_and_leaves_nothing(self, how, message):
        result = support.run(support.mpirun(2, support.PROGRAMS / "ending.py", how))
        self.assertNotEqual(result.status, 0)
        self.assertRegex(result.output, message)
        self.assertLess(
            result.ended_at - float(re.search(r"ending at (\S+)", result.output)[1]), 10
        )
        pids = re.findall(r"pid (\d+)", result.output)
        deadline = time.monotonic() + 5
        while any(map(support.is_running, pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(list(map(support.is_running, pids)), [False, False])
        self.assertRegex(result.output, r"/dev/shm/#\d+ \(deleted\)")  # It never had a name.


class StartingTest(support.TestCase):
    @support.slow
    def test_a_users_comm_and_children(self):
        output = support.run(support.mpirun(3, support.PROGRAMS / "neighbours.py")).succeeded()
        for line in [
            "0 of 3: 0 of 2, total 3",
            "1 of 3: 1 of 2, total 3",
            "2 of 3: 0 of 1, total 3",
        ]:
            self.assertIn(line, output)
        self.assertEqual(output.count("child of size 1"), 4)

    @support.slow
    def test_alone_without_mpi_inside_a_slurm_allocation(self):
        output = support.run(support.python(support.PROGRAMS / "alone.py")).succeeded()
        self.assertIn("0 of 1 by local: -2.0", output)
        self.assertIn("num_ps is ignored", output)

    @support.slow
    def test_a_launcher_from_another_mpi_is_refused(self):
        command = support.python("-c", "import graphsync; graphsync.init()")
        foreign = {"MV2_COMM_WORLD_SIZE": "4", "MV2_COMM_WORLD_RANK": "2"}
        result = support.run(command, env=foreign)
        self.assertNotEqual(result.status, 0)
        self.assertRegex(result.output, "started 4 processes, but MPI sees 1.*different MPIs")

    @testing.multiprocess()
    def test_a_second_init(self):
        gs.init()
        gs.init(num_ps=0)
        self.assertRaisesRegex(gs.SetupError, "backend='auto'", gs.init, backend="mpi")
        self.assertTrue(gs.is_initialized())
        gs.shutdown()
        gs.shutdown()
        self.assertFalse(gs.is_initialized())
        self.assertRaisesRegex(gs.SetupError, "has left", gs.init)
        self.assertRaisesRegex(gs.Error, "has left", gs.barrier)

    @testing.multiprocess()
    def test_what_cannot_run_is_an_error(self):
        for options, text in [
            ({"backend": "nccl"}, "GPU"),
            ({"backend": "local"}, "2 workers"),
            ({"num_ps": 2}, "mpirun -n 3"),
            ({"num_ps": gs.rank()}, "(?s)alike.*num_ps=0.*num_ps=1"),
        ]:
            self.assertRaisesRegex(gs.SetupError, text, support.rejoin, **options)

    @testing.multiprocess()
    def test_without_shared_memory(self):
        with mock.patch.object(segment, "DIRECTORY", "/nonexistent"):
            self.assertRaisesRegex(gs.SetupError, "/nonexistent", support.rejoin, backend="shm")
            support.rejoin()
        self.assertEqual((gs.backend(), gs.allreduce(1, "sum")), ("mpi", 2))

    @testing.multiprocess()
    def test_pinning_gets_one_warning(self):
        cpus, rank = sorted(os.sched_getaffinity(0)), gs.rank()
        if len(cpus) < 2:
            self.skipTest("needs two cores")
        self.addCleanup(os.sched_setaffinity, 0, cpus)
        os.sched_setaffinity(0, [cpus[rank]])
        with mock.patch("graphsync.util.log.logger.warning") as warning:
            support.rejoin()
        self.assertEqual(
            ["--bind-to none" in c[0][0] for c in warning.call_args_list], [True] * (rank == 0)
        )

    @testing.multiprocess()
    def test_an_untested_tensorflow_gets_one_warning(self):
        with mock.patch("graphsync.compat.versions.VERSION", (2, 3)):
            with mock.patch("graphsync.util.log.logger.warning") as warning:
                support.rejoin()
                gs.init()
        self.assertEqual(
            ["untested" in c[0][0] for c in warning.call_args_list], [True] * gs.is_chief()
        )

    def test_shared_memory_fits_in_a_container(self):
        self.assertLess(max(map(shm.segment_bytes, range(2, 257))), 40 << 20)

    def test_wrong_arguments(self):
        for error, options in [
            (ValueError, {"backend": "gloo"}),
            (ValueError, {"num_ps": -1}),
            (TypeError, {"num_ps": "1"}),
            (ValueError, {"timeout_secs": 0}),
            (ValueError, {"job_name": "ps"}),
            (ValueError, {"cluster": {"worker": ["localhost:1"]}}),
        ]:
            self.assertRaisesRegex(error, next(iter(options)), gs.init, **options)
        self.assertFalse(gs.is_initialized())


if __name__ == "__main__":
    testing.main()
