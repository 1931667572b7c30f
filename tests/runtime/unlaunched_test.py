"""How jobs of two workers and a ps start and end when no launcher watches over them."""

import json
import re
import tempfile
from pathlib import Path

import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing

SCENARIOS = """
    clean proxied never_starts port_taken
    worker_raises worker_exits worker_aborts worker_killed
    ps_killed ps_killed_under_tensorflows_session chief_hosts_after_it_has_finished
    sigterm_for_all ctrl_c_for_one sigterm_for_the_ps ps_frozen
""".split()
TASKS = ["worker 0", "worker 1", "ps 0"]


@support.slow
class UnlaunchedTest(support.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.folder = tempfile.TemporaryDirectory()
        program = support.python(support.PROGRAMS / "unlaunched.py", cls.folder.name, *SCENARIOS)
        support.run(program, 300).succeeded()
        cls.outcomes = json.loads(Path(cls.folder.name, "outcomes.json").read_text())

    @classmethod
    def tearDownClass(cls):
        cls.folder.cleanup()
        super().tearDownClass()

    def assertEnded(self, scenario, task, status, message=""):
        actual, output = self.outcomes[scenario][task]
        self.assertEqual(actual, status, output)
        self.assertRegex(output + " ", message or ".")

    @parameterized.parameters("clean", "proxied")
    def test_jobs_that_run_at_once_end_by_themselves(self, scenario):
        for rank in range(2):
            self.assertEnded(scenario, f"worker {rank}", 0, f"{rank} of 2 by shm: w moved by -5.0")
        self.assertEnded(scenario, "ps 0", 0)
        self.assertFalse(self.outcomes["proxy was used"])

    @parameterized.parameters(
        ("worker_raises", 1, "worker 1 .*raised KeyError: 'the cause'"),
        ("worker_exits", 3, "worker 1 .*exited with 3"),
        ("worker_aborts", 1, "worker 1 aborted the job: out of coffee"),
        ("worker_killed", -9, r"lost worker 1 \(localhost:\d+\)"),
    )
    def test_a_failed_worker_fails_the_others(self, scenario, status, message):
        self.assertEnded(scenario, "worker 1", status)
        for task in ("worker 0", "ps 0"):
            self.assertEnded(scenario, task, 1, "PeerFailedError: " + message)

    @parameterized.parameters("ps_killed", "ps_killed_under_tensorflows_session")
    def test_a_killed_ps_is_named(self, scenario):
        for task in TASKS[:2]:
            self.assertEnded(scenario, task, 1, r"PeerFailedError: .*lost ps 0 \(localhost:\d+\)")

    def test_a_frozen_ps_is_named(self):
        for task in TASKS[:2]:
            self.assertEnded("ps_frozen", task, 1, "PeerFailedError: .*lost ps 0 .*not answered")

    def test_a_task_that_never_starts_is_named(self):
        address = self.outcomes["never_starts"]["cluster"]["worker"][1]
        for task in ("worker 0", "ps 0"):
            self.assertEnded(
                "never_starts", task, 1, rf"gave up after 2 s .*worker 1 \({address}\)"
            )

    def test_a_taken_port_is_named(self):
        port = self.outcomes["port_taken"]["cluster"]["ps"][0].split(":")[1]
        self.assertEnded("port_taken", "ps 0", 1, f"port {port} is probably taken")

    @parameterized.parameters(
        ("sigterm_for_all", 143, "got SIGTERM"),
        ("ctrl_c_for_one", 130, "worker 1 got SIGINT"),
        ("sigterm_for_the_ps", 143, "ps 0 got SIGTERM"),
    )
    def test_a_signal_stops_all_on_one_step_and_the_chief_saves(self, scenario, status, message):
        outcome = self.outcomes[scenario]
        for task in TASKS:
            self.assertEnded(scenario, task, status, message)
        steps = set(
            re.findall(r"stopped after (\d+)", outcome["worker 0"][1] + outcome["worker 1"][1])
        )
        self.assertEqual(steps, {str(tf.train.load_variable(outcome["folder"], "global_step"))})

    def test_the_chief_hosts_shared_state_until_all_have_left(self):
        scenario = "chief_hosts_after_it_has_finished"
        self.assertEnded(scenario, "ps 0", 0)
        self.assertEnded(scenario, "worker 1", 0, "rank 2 read 40")


if __name__ == "__main__":
    testing.main()
