"""--auto, on scripts that know nothing of graphsync."""

import importlib.util
import re
from pathlib import Path

import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from graphsync import testing

UNEDITED = support.PROGRAMS / "unedited"
UNPORTED = support.PROGRAMS / "unported.py"
NEEDS = {
    "estimator": ["tensorflow_estimator"],
    "slim_train": ["tf_slim", "tensorflow_core"],  # The latter has tf.contrib.
}
SCRIPTS = [
    path
    for path in sorted(UNEDITED.glob("*.py"))
    if path.stem != "batches" and any(map(importlib.util.find_spec, NEEDS.get(path.stem, ["os"])))
]


def auto(count, *words):
    return support.python("-m", "graphsync", "run", "-n", count, "--auto", *words)


def contents(folder):
    """Without what depends on the clock."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    events = [re.sub(r"tfevents.*", "", name) for name in names if "tfevents" in name]
    exports = [re.sub(r"\d{10}", "", name) for name in names if name.endswith("saved_model.pb")]
    return sorted(set(events)), exports


class UneditedTest(support.TestCase):
    def assertSameFiles(self, folder, reference):
        ours, theirs = (tf.train.latest_checkpoint(str(each)) for each in (folder, reference))
        self.assertEqual(Path(ours).name, Path(theirs).name)
        self.assertEqual(tf.train.list_variables(ours), tf.train.list_variables(theirs))
        for name in {name for name, _ in tf.train.list_variables(theirs)} - {"pop_mean"}:
            self.assertClose(*(tf.train.load_variable(path, name) for path in (ours, theirs)), 1e-4)
        self.assertEqual(contents(folder), contents(reference))

    def test_they_give_the_checkpoints_of_one_process(self):
        folder, each = Path(self.create_tempdir()), support.PROGRAMS / "run_each.py"
        with support.Process(support.python(each, folder / "alone", *SCRIPTS)) as alone:
            output = support.run(auto(2, each, folder / "auto", *SCRIPTS), 240).succeeded()
            alone.wait().succeeded()
        for script in SCRIPTS:
            with self.subTest(script.stem):
                self.assertSameFiles(folder / "auto" / script.stem, folder / "alone" / script.stem)
        self.assertLen(list(folder.glob("auto/feed_dict/*tfevents*")), 1)
        self.assertEmpty(list(folder.glob("auto/records/.*")))
        for words, change in [
            ("AdamOptimizer", "the gradients of 3 variable.s. are averaged over 2 workers"),
            ("global_variables_initializer", "every worker gets the chief's variables"),
            ("FileWriter", "only the chief writes these summaries"),
            ("saver.save", "only the chief writes this checkpoint"),
            ("simple_save", "only the chief writes this export"),
        ]:
            self.assertRegex(
                output, f"{support.line_of(UNEDITED / 'feed_dict.py', words)}: {change}"
            )
        self.assertIn("the effective batch size is 12, of which the chief has 6", output)

    @parameterized.named_parameters((script.stem, script) for script in SCRIPTS)
    @support.exhaustive
    def test_on_its_own_under_mpirun(self, script):
        folder, reference = Path(self.create_tempdir()), Path(self.create_tempdir())
        command = support.mpirun(3, "-m", "graphsync", "exec", "--auto", script, folder)
        with support.Process(support.python(script, reference)) as alone:
            support.run(command).succeeded()
            alone.wait().succeeded()
        self.assertSameFiles(folder, reference)

    @support.slow
    def test_without_the_flag_nothing_is_patched(self):
        text = "import graphsync as gs, sys; gs.init(); print('graphsync.auto' in sys.modules)"
        self.assertEndsWith(support.run(support.python("-c", text)).succeeded(), "False\n")


class StoppingTest(support.TestCase):
    def assertStops(self, trait, status, message):
        process = support.run(auto(2, UNPORTED, trait))
        self.assertEqual(process.status, status, process.output)
        line = support.line_of(UNPORTED, f"# .*{trait}")
        self.assertRegex(process.output, f"(?s){line}: {message}")
        self.assertNotIn("has trained", process.output)

    @support.slow
    def test_the_same_batches(self):
        self.assertStops("seeded", 1, r"all workers compute the same.*dataset.shard\(gs.size")

    @support.slow
    def test_drift(self):
        self.assertStops("drift", 1, "centre differs between the workers")

    @support.slow
    def test_a_race_with_a_counter_does_not_stop_the_job(self):
        output = support.run(
            auto(2, UNPORTED, "race", Path(self.create_tempdir(), "m"))
        ).succeeded()
        self.assertIn(f"{support.line_of(UNPORTED, 'The increment')}: this counter", output)
        first, second = re.findall(r"has trained to (\w+)", output)
        self.assertEqual(first, second)

    @parameterized.parameters(
        ("race and drift", 1, "centre differs"),
        ("tokens", 1, "weights differs"),
        ("dropout", 1, "all workers .* get the same batches"),
        ("callable", 1, "all workers compute the same"),
        ("server", 2, "it starts a tf.train.Server"),
        ("eager", 2, "the script trains eagerly"),
    )
    @support.slow
    def test_further_causes(self, trait, status, message):
        self.assertStops(trait, status, message)

    @parameterized.parameters(
        ("rate", 1, "weights differs"),
        ("keras", 1, "all workers compute the same"),
        ("horovod", 2, "it is written for Horovod"),
        ("ported", 2, "it reduces its gradients with graphsync already"),
    )
    @support.exhaustive
    def test_causes_like_those(self, trait, status, message):
        self.assertStops(trait, status, message)


if __name__ == "__main__":
    testing.main()
