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
FAULT = (
    r"gradients/matmul_grad/MatMul\w* \(MatMul\) differs when it is split, .* \(behaviour.py:\d+\)"
)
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

    def compare(self, command, scripts, least_split=5, env=None):
        folder = Path(self.create_tempdir())
        with support.Process(support.python(RUN_EACH, folder / "alone", *scripts)) as alone:
            output = support.run(
                [*command, RUN_EACH, folder / "auto", *scripts], 400, env=env
            ).succeeded()
            wanted = alone.wait().succeeded()
        for script in scripts:
            self.assertSameFiles(folder / "auto" / script.stem, folder / "alone" / script.stem)
        self.assertEqual(printed(output, "script"), printed(wanted, "script"))
        caught = [printed(each, "caught") for each in (output, wanted)]
        if "CUT" in (env or {}):  # An error that quotes the batch has only the part that failed.
            caught = [[text.split()[0] for text in each] for each in caught]
        self.assertEqual(*caught)
        ours, theirs = (" ".join(printed(each, "loss")).split() for each in (output, wanted))
        self.assertClose(list(map(float, ours)), list(map(float, theirs)), 1e-4)
        self.assertEqual(printed(output, "refused"), [])
        for script, count in zip(scripts, printed(output, "split")):
            self.assertGreaterEqual(int(count), least_split, script.stem)
        self.assertLen(printed(output, "split"), len(scripts))
        for script, answer in zip(scripts, printed(output, "sharded")):
            if script.stem == "slots" and "--always-split" in command:
                self.assertEqual(answer, "True")
        for script, count in zip(scripts, printed(output, "kinds")):
            if script.stem == "new_ops":  # Each kind has its own plan, which takes time and memory.
                self.assertLess(int(count), 8)
        return output


class UneditedTest(Comparing):
    def test_they_print_and_write_what_they_do_alone(self):
        quick = [UNEDITED / f"{name}.py" for name in ("slots", "dataset", "mistakes")]
        is_slow = os.environ.get("GRAPHSYNC_SLOW_TESTS")
        self.compare(auto(2, "--always-split"), SCRIPTS if is_slow else quick)

    @support.slow
    def test_by_default_they_go_from_whole_to_split_and_back(self):
        self.compare(auto(2), SCRIPTS, least_split=1, env={"HURRY": "1"})

    @support.slow
    def test_they_do_so_when_every_step_and_variable_is_cut(self):
        quick = [UNEDITED / f"{name}.py" for name in ("embeddings", "resume", "mistakes")]
        scripts = SCRIPTS if os.environ.get("GRAPHSYNC_SLOW_TESTS") else quick
        output = self.compare(auto(2), scripts, env={"CUT": "variables"})
        self.assertGreater(np.median(list(map(int, printed(output, "in shares")))), 0)

    @support.exhaustive
    def test_they_do_so_when_one_worker_takes_the_rows_in_turn(self):
        self.compare(auto(1), SCRIPTS, env={"CUT": "steps"})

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
        self.compare(auto(2), [script], least_split=1, env={"HURRY": "1"})
        self.compare(auto(2), [script], env={"CUT": "variables"})
        print(script.stem, shares, *re.findall("graphsync --auto: .*", output), sep="\n")


class ProcessTest(support.TestCase):
    def start(self, action, *flags, prefix=(), env=None):
        self.model = Path(self.create_tempdir(), "model")
        command = auto(2, "--always-split", *flags, BEHAVIOUR, action, self.model)
        return self.enter_context(support.Process([*prefix, *command], env))

    @support.slow
    def test_the_script_is_alone_and_has_its_own_input_and_status(self):
        job = self.start("alone", prefix=["sh", "-c", 'echo hello | "$@"', "sh"]).wait()
        self.assertEqual(job.status, 3, job.output)
        self.assertEqual(printed(job.output, "(?:child|read)"), ["[]", "hello 0 1 1"])
        self.assertRegex(job.output, "import: .*use --as-horovod")
        self.assertNotRegex(job.output, "ending the job|worker . exited with|Exception ignored")
        line = support.line_of(BEHAVIOUR, "The step")
        self.assertRegex(job.output, rf"{line}: 10 of 10 runs were split over 2 workers, \d+% of")
        self.assertIn(
            f"held back: Qr mixes the rows ({support.line_of(BEHAVIOUR, 'qr')})", job.output
        )

    @support.slow
    def test_the_scripts_settings_hold_on_every_worker(self):
        env = {"PYTHONPATH": str(support.PROGRAMS / "watch_sessions")}
        output = self.start("settings", env=env).wait().succeeded()
        self.assertIn("10 of 10 runs were split", output)
        processes, settings = zip(*re.findall(r"settings of (\d+): (.*)", output))
        self.assertEqual((len(set(processes)), len(set(settings))), (2, 1), output)
        self.assertStartsWith(settings[0], "{'onednn': '0', 'jit': 1, 'mixed': 1")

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
        self.assertRegex(job.output, FAULT + "\n.*: 1 finding in 1 steps")


if __name__ == "__main__":
    testing.main()
