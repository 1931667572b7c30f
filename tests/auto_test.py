"""--auto, on scripts that know nothing of graphsync."""

import importlib.util
import os
import re
import signal
import unittest
from pathlib import Path

import numpy as np
import psutil
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing
from graphsync.auto import report
from graphsync.auto.policy import Policy
from graphsync.auto.steps import Record

UNEDITED = support.PROGRAMS / "unedited"
BEHAVIOUR = support.PROGRAMS / "behaviour.py"
NEEDS = {
    "estimator": ["tensorflow_estimator"],
    "slim_train": ["tf_slim", "tensorflow_core"],  # The latter has tf.contrib.
}
SCRIPTS = [
    path
    for path in sorted(UNEDITED.glob("*.py"))
    if path.stem != "batches" and any(map(importlib.util.find_spec, NEEDS.get(path.stem, ["os"])))
]
RUN_EACH = support.PROGRAMS / "run_each.py"


def auto(count, *words):
    return support.python("-m", "graphsync", "run", "-n", count, "--auto", *words)


def contents(folder):
    """Without what depends on the clock."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    events = [re.sub(r"tfevents.*", "", name) for name in names if "tfevents" in name]
    exports = [re.sub(r"\d{10}", "", name) for name in names if name.endswith("saved_model.pb")]
    return sorted(set(events)), exports


def printed(output, start):
    return re.findall(f"(?m)^{start}: (.*)", output)


class Comparing(support.TestCase):
    def assertSameFiles(self, folder, reference):
        ours, theirs = (tf.train.latest_checkpoint(str(each)) for each in (folder, reference))
        self.assertEqual(Path(ours).name, Path(theirs).name)
        self.assertEqual(tf.train.list_variables(ours), tf.train.list_variables(theirs))
        for name, _ in tf.train.list_variables(theirs):
            values = (tf.train.load_variable(path, name) for path in (ours, theirs))
            np.testing.assert_allclose(*values, 1e-4, 1e-4, err_msg=f"{name} in {ours}")
        self.assertEqual(contents(folder), contents(reference))

    def compare(self, command, scripts):
        folder = Path(self.create_tempdir())
        with support.Process(support.python(RUN_EACH, folder / "alone", *scripts)) as alone:
            output = support.run([*command, RUN_EACH, folder / "auto", *scripts], 400).succeeded()
            wanted = alone.wait().succeeded()
        for script in scripts:
            self.assertSameFiles(folder / "auto" / script.stem, folder / "alone" / script.stem)
        for kind in ("script", "caught"):
            self.assertEqual(printed(output, kind), printed(wanted, kind))
        ours, theirs = (" ".join(printed(each, "loss")).split() for each in (output, wanted))
        self.assertClose(list(map(float, ours)), list(map(float, theirs)), 1e-4)
        self.assertEqual(printed(output, "refused"), [])
        for script, count in zip(scripts, printed(output, "split")):
            self.assertGreaterEqual(int(count), 5, script.stem)
        self.assertLen(printed(output, "split"), len(scripts))
        for script, answer in zip(scripts, printed(output, "sharded")):
            self.assertTrue(answer == "True" or script.stem != "slots")
        return output


class UneditedTest(Comparing):
    def test_they_print_and_write_what_they_do_alone(self):
        quick = [UNEDITED / f"{name}.py" for name in ("slots", "dataset", "mistakes")]
        is_slow = os.environ.get("GRAPHSYNC_SLOW_TESTS")
        self.compare(auto(2, "--always-split"), SCRIPTS if is_slow else quick)

    @support.slow
    def test_three_workers_under_mpirun(self):
        command = support.mpirun(3, "-m", "graphsync", "exec", "--auto", "--always-split")
        self.compare(
            command, [UNEDITED / f"{name}.py" for name in ("mistakes", "batch_norm", "slots")]
        )


@unittest.skipUnless(importlib.util.find_spec("tensorpack"), "needs the stack libraries")
class LibrariesTest(Comparing):
    @parameterized.named_parameters(
        (p.stem, p) for p in sorted(support.PROGRAMS.glob("libraries/*.py"))
    )
    def test_code_by_others(self, script):
        output = self.compare(auto(2, "--always-split"), [script])
        shares = re.findall(r"(?m)^share: (.*)", output)
        self.assertGreater(max(map(float, shares)), 0.9, output)
        print(script.stem, *re.findall("graphsync --auto: .*", output), sep="\n")


class ProcessTest(support.TestCase):
    def start(self, action, *flags, prefix=()):
        self.model = Path(self.create_tempdir(), "model")
        command = auto(2, "--always-split", *flags, BEHAVIOUR, action, self.model)
        return self.enter_context(support.Process([*prefix, *command]))

    @support.slow
    def test_the_script_is_alone_and_has_its_own_input_and_status(self):
        job = self.start("alone", prefix=["sh", "-c", 'echo hello | "$@"', "sh"]).wait()
        self.assertEqual(job.status, 3, job.output)
        self.assertEqual(printed(job.output, "(?:child|read)"), ["[]", "hello 0 1 1"])
        self.assertRegex(job.output, "import: .*use --as-horovod")
        self.assertNotRegex(job.output, "ending the job|worker . exited with|Exception ignored")
        line = support.line_of(BEHAVIOUR, "The step")
        self.assertRegex(job.output, rf"{line}: 10 of 10 runs were split over 2 workers, \d+% of")
        self.assertIn(f"held back: Qr has no rule ({support.line_of(BEHAVIOUR, 'qr')})", job.output)

    @support.slow
    def test_ctrl_c_is_the_scripts(self):
        job = self.start("interrupted")
        job.wait_for("training")
        job.popen.send_signal(signal.SIGINT)
        self.assertIn("saved", job.wait(60).output)
        self.assertEqual(job.status, 0, job.output)
        self.assertTrue(tf.train.checkpoint_exists(str(self.model)))

    @support.slow
    def test_a_lost_executor_ends_the_job(self):
        job = self.start("interrupted")
        job.wait_for("training")
        tasks = [p for p in psutil.Process(job.popen.pid).children(True) if "-m" in p.cmdline()]
        ranks = {
            p.environ().get("OMPI_COMM_WORLD_RANK") or p.environ().get("PMI_RANK"): p for p in tasks
        }
        os.kill(ranks["1"].pid, signal.SIGKILL)
        self.assertNotEqual(job.wait(20).status, 0)
        self.assertIn("worker 1 was killed by SIGKILL", job.output)

    @support.slow
    def test_the_check_passes_and_writes_nothing(self):
        output = self.start("plain", "--check").wait().succeeded()
        self.assertIn("--check: no findings in 6 steps that were split over 2 workers", output)
        self.assertEmpty(list(self.model.parent.iterdir()))

    @support.slow
    def test_the_check_names_the_first_op_that_a_wrong_rule_spoils(self):
        job = self.start("faulty", "--check").wait()
        self.assertEqual(job.status, 1, job.output)
        self.assertRegex(
            job.output, r"Variable differs by.*\n.*gradients/matmul_grad/MatMul\w* \(MatMul"
        )


def simulate(whole_secs, split_secs, runs):
    """The time of so many steps, in multiples of the script's own; and the policy."""
    policy, total, is_new = Policy(), 0, True
    for _ in range(runs):
        if policy.is_splitting:
            total += split_secs + is_new
            policy.note_split(split_secs + is_new, is_new)
            is_new = False
        else:
            total += whole_secs
            policy.note_whole(whole_secs)
    return total / whole_secs / runs, policy


class PolicyTest(support.TestCase):
    def test_it_splits_only_where_that_pays(self):
        self.assertLess(simulate(0.2, 0.1, 500)[0], 0.53)
        self.assertAlmostEqual(simulate(0.0005, 0.002, 20000)[0], 1)
        for split_secs in (0.0101, 0.014, 0.1):
            ratio, policy = simulate(0.01, split_secs, 10000)
            self.assertBetween(ratio, 1, 1.03)
            self.assertFalse(policy.is_splitting)

    def test_it_shards_only_where_that_pays(self):
        for plain, sharded, wanted in [(0.1, 0.08, 0.08), (0.1, 0.11, 0.1), (0.21, 0.15, 0.15)]:
            policy = Policy()
            for _ in range(60):
                secs = (sharded if policy.is_sharding else plain) if policy.is_splitting else 0.2
                if policy.is_splitting:
                    policy.note_split(secs, False, 10**6)
                else:
                    policy.note_whole(secs)
            self.assertEqual(secs, wanted)

    def test_the_report(self):
        record = Record()
        record.line, record.policy = "train.py:9", simulate(0.2, 0.1, 50)[1]
        record.runs, record.split_runs, record.share = 50, 44, 0.97
        record.secs, record.split_secs, record.input_secs = 6.0, 5.0, 1.0
        self.assertEqual(
            list(report.lines([record], 2, 2.0)),
            [
                "train.py:9: 44 of 50 runs were split over 2 workers, 97% of the work in each, "
                "at 2.00 times the chief's speed alone",
                "  held back: the input pipeline takes 20% of a step",
                "  held back: Python between the steps takes 25% of the time",
            ],
        )


if __name__ == "__main__":
    testing.main()
