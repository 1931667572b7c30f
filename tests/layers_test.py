"""Imports point down, in Python and in C."""

import ast
import re
from pathlib import Path

from absl.testing import absltest

SOURCE = Path(__file__).resolve().parent.parent / "graphsync"
# From the top. Those in one string are adapters, which may use each other.
LAYERS = [
    "__init__ __main__ exports errors cli horovod auto check testing ray",
    *"partition session training ps ops runtime engine".split(),
    *"transport native process cluster util".split(),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


class LayersTest(absltest.TestCase):
    def test_python(self):
        upward = [
            f"{path.relative_to(SOURCE)} imports {'.'.join(name)}"
            for path in SOURCE.rglob("*.py")
            for name in imported(path)
            if name[0] == "graphsync"
            and DEPTH.get([*name, ""][1], 0) < DEPTH[Path(path.relative_to(SOURCE).parts[0]).stem]
        ]
        self.assertEqual(upward, [])

    def test_only_the_stand_in_imports_keras(self):
        users = {
            path.relative_to(SOURCE).parts[0]
            for path in SOURCE.rglob("*.py")
            if any("keras" in part for name in imported(path) for part in name)
        }
        self.assertEqual(users, {"horovod"})

    def test_c(self):
        folder = SOURCE / "native" / "c"
        order = re.findall(r"(?m)^ \*   (\w+\.c) ", (folder / "graphsync.h").read_text())
        self.assertCountEqual(order, [path.name for path in folder.glob("*.c")])
        known = set()
        for name in order:
            text = re.sub(r"(?s)/\*.*?\*/", "", (folder / name).read_text())
            known.update(re.findall(r"(?m)^\w.*?\b(graphsync_\w+)\(", text))
            used = set(re.findall(r"graphsync_\w+", text)) - {"graphsync_tf"}
            self.assertEqual(used - known, set(), name)


if __name__ == "__main__":
    absltest.main()
