"""--check finds each mistake that is planted, and none where there is none."""

from pathlib import Path

import support
from absl.testing import parameterized

from graphsync import testing

PORTED, EXAMPLES = support.PROGRAMS / "ported.py", support.ROOT / "examples"
FINDINGS = {
    "start": "the workers start from different weights: weights",
    "never": "gradients are never reduced: that of weights",
    "twice": "gradients are reduced twice",
    "batches": "every worker gets the same batches",
    "drift": "variables drift apart: centre",
    "checkpoint": "several workers write one checkpoint: workers 0, 1",
    "one_gpu": "two workers use one GPU",
    "host": "GPU gradients go through the host",
}


def check(*words, count=2, env=None):
    command = support.python("-m", "graphsync", "run", "-n", count, "--check", *words)
    return support.run(command, env=env)


def assert_finds(case, mistakes, env=None):
    folder = Path(case.create_tempdir())
    files = {name: name.encode() for name in ("checkpoint", "model.index", "weights.npy")}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    process = check(PORTED, folder, *mistakes, env=env)
    case.assertEqual(process.status, int(bool(mistakes)), process.output)
    case.assertRegex(process.output, f"--check: {len(mistakes) or 'no'} findings? in 6 steps on 2")
    for mistake in mistakes:
        line = support.line_of(PORTED, f"# .*{mistake}")
        case.assertRegex(process.output, f"{line}: {FINDINGS[mistake]}.*\n.*Fix: \\w")
    case.assertEqual({path.name: path.read_bytes() for path in folder.iterdir()}, files)


class CheckTest(support.TestCase):
    @support.slow
    def test_mistakes(self):
        assert_finds(self, ["start", "twice", "batches", "checkpoint"])

    @support.slow
    def test_mistakes_that_make_weights_differ(self):
        assert_finds(self, ["never", "drift"])

    @parameterized.parameters("", "start", "never", "twice", "batches", "drift", "checkpoint")
    @support.exhaustive
    def test_one_mistake_or_none(self, mistake):
        assert_finds(self, mistake.split())

    @support.slow
    def test_a_script_that_has_not_been_ported(self):
        process = check(support.PROGRAMS / "unported.py")
        self.assertEqual(process.status, 1, process.output)
        self.assertRegex(process.output, "(?s)different weights.*never reduced.*same batches")

    @support.slow
    def test_the_script_sees_its_own_writes_and_nobody_else_does(self):
        folder = Path(self.create_tempdir())
        files = {"log": "start", "gone": "kept"}
        for name, text in files.items():
            (folder / name).write_text(text)
        output = check("--auto", support.PROGRAMS / "own_files.py", folder).succeeded()
        self.assertIn("it has seen its own writes", output)
        self.assertEqual({path.name: path.read_text() for path in folder.iterdir()}, files)

    @parameterized.parameters(
        (2, "train.py"), (3, "--num-ps=1 train.py"), (2, "--auto single_process.py")
    )
    @support.slow
    def test_our_examples(self, count, words):
        self.assertFindsNothing(count, words)

    @parameterized.parameters(
        (3, "--num-ps=1 train.py --async"),
        (3, "uneven_text.py"),
        (2, "learner_and_actors.py"),
        (3, "counter_and_queue.py"),
        (3, "--num-ps=1 tf_config_mnist.py"),
    )
    @support.exhaustive
    def test_our_other_examples(self, count, words):
        self.assertFindsNothing(count, words)

    def assertFindsNothing(self, count, words):
        words = [EXAMPLES / word if word.endswith(".py") else word for word in words.split()]
        self.assertIn("no findings", check(*words, count=count).succeeded())

    @support.slow
    def test_a_script_for_horovod(self):
        text = (support.PROGRAMS / "for_horovod.py").read_text()
        right = self.create_tempfile("right.py", text).full_path
        self.assertIn("no findings", check(right).succeeded())
        text = text.replace("hvd.BroadcastGlobalVariablesHook(0)", "")
        self.assertIn(
            "different weights", check(self.create_tempfile("wrong.py", text).full_path).output
        )

    @parameterized.parameters(
        ("", "no findings in 6 steps"),
        ("never", "ported_tape.py:23: variables drift apart: weights.*\n.*DistributedGradientTape"),
    )
    @support.slow
    def test_a_tape_in_a_function(self, mistake, finding):
        self.assertFindsInTape(mistake, finding)

    @parameterized.parameters(
        ("start", "start from different weights"), ("batches", "the same batches")
    )
    @support.exhaustive
    def test_other_mistakes_with_a_tape(self, mistake, finding):
        self.assertFindsInTape(mistake, finding)

    def assertFindsInTape(self, mistake, finding):
        process = check(support.PROGRAMS / "ported_tape.py", mistake)
        self.assertEqual(process.status, int(bool(mistake)), process.output)
        self.assertRegex(process.output, finding)


if __name__ == "__main__":
    testing.main()
