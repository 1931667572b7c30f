"""The manual: its examples run, its messages exist, and it leaves no public name out."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import support
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync import testing
from graphsync.runtime import api

PAGES = sorted([*support.ROOT.glob("*.md"), *support.ROOT.glob("docs/*.md")])


def examples(page):
    """Python blocks, and the new side of each diff."""
    for kind, text in re.findall(r"```(python|diff)\n(.*?)```", page.read_text(), re.S):
        lines = text.splitlines()
        yield "\n".join(line[1:] for line in lines if line[:1] != "-") if kind == "diff" else text


class DocsTest(support.TestCase):
    @testing.multiprocess(3)
    def test_the_examples_run(self):
        programs = [
            (page, text) for page in PAGES if page.name != "testing.md" for text in examples(page)
        ]
        self.assertGreater(len(programs), 5)
        for page, text in programs:
            self.run_as_a_script(text, page, {})

    @testing.multiprocess(3)
    def test_every_public_name_has_an_example_that_runs(self):
        for name in gs.__all__:
            text = textwrap.dedent(inspect.getdoc(getattr(gs, name)).partition("Example:\n")[2])
            self.assertRegex(text, rf"\b{name.lower()}\b|\.{name}\b")
            start = "" if re.search(r"(?m)^gs\.init\(", text) else "gs.init()\n"
            self.run_as_a_script(start + text, name, {"gs": gs, "tf": tf})

    def run_as_a_script(self, text, name, names):
        gs.shutdown()
        api.forget()
        tf.reset_default_graph()
        try:
            exec(compile(text, str(name), "exec"), names)
        except SystemExit as served:
            self.assertEqual((served.code, gs.is_ps()), (0, True))

    @support.slow
    def test_the_example_of_a_test_passes(self):
        (text,) = examples(support.ROOT / "docs" / "testing.md")
        path = self.create_tempfile("reduce_test.py", text).full_path
        self.assertIn("Ran 2 tests", support.run(support.python(path)).succeeded())

    def test_every_public_name_is_documented_and_tested(self):
        manual = (support.ROOT / "docs" / "api.md").read_text()
        tests = "".join(path.read_text() for path in (support.ROOT / "tests").rglob("*.py"))
        self.assertEqual(
            [name for name in gs.__all__ if not re.search(rf"`{name}[`(]", manual)], []
        )
        self.assertEqual(
            [name for name in gs.__all__ if not re.search(rf"gs\.{name}\b", tests)], []
        )

    def test_troubleshooting_quotes_real_messages(self):
        trees = [ast.parse(path.read_text()) for path in Path(gs.__file__).parent.rglob("*.py")]
        source = "".join(map(ast.dump, trees)).replace("\\'", "'")
        headings = re.findall(
            r"### `(.*)`", (support.ROOT / "docs" / "troubleshooting.md").read_text()
        )
        self.assertEqual(
            [heading for heading in headings if heading not in source],
            # Open MPI's, and TensorFlow's.
            ["There are not enough slots available", "Cannot merge devices with incompatible jobs"],
        )

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
                self.assertTrue((page.parent / target).exists(), target)
                if anchor:
                    text = re.sub(r"[.`]", "", (page.parent / target).read_text().lower())
                    self.assertIn("# " + anchor.replace("-", " "), text)


if __name__ == "__main__":
    testing.main()
