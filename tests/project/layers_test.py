"""Imports point down, in Python and in C."""

import ast
import re
from pathlib import Path

from absl.testing import absltest

SOURCE = Path(__file__).resolve().parents[2] / "graphsync"
# From the top. Those in one string are adapters, which may use each other.
LAYERS = [
    "__init__ __main__ exports errors cli horovod auto check testing ray",
    *"partition restarts session training ps ops analysis runtime engine".split(),
    *"transport native process cluster compat util".split(),
]
NOT_TENSORFLOWS = "_replace _fields _asdict _exit _getframe _current_frames _handleof".split()
NOT_TENSORFLOWS += "_test_method _testMethodName".split()
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def private_names(node):
    names = [node.attr] if isinstance(node, ast.Attribute) else []
    if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
        names += [ast.literal_eval(arg) for arg in node.args[1:2] if hasattr(arg, "s")]
    return [name for name in names if re.fullmatch("_[a-z]\\w*", name)]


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
            if any(name[0] != "graphsync" and "keras" in str(name) for name in imported(path))
            or "tensorflow.keras" in path.read_text()
        }
        self.assertEqual(users, {"horovod"})

    def test_only_compat_uses_tensorflows_private_names(self):
        """A private name is ours if code outside compat/ defines it."""
        trees = {
            path.relative_to(SOURCE): ast.parse(path.read_text())
            for path in SOURCE.rglob("*.py")
            if path.parent.name != "compat"
        }
        nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
        ours = set(NOT_TENSORFLOWS)
        for _, node in nodes:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.keyword)):
                ours.add(getattr(node, "name", None) or getattr(node, "arg", None))
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                is_own = getattr(getattr(node, "value", None), "id", None) in (None, "self")
                ours.update([getattr(node, "attr", None) or getattr(node, "id", None)] * is_own)
        found = [
            f"{path}: {name}"
            for path, node in nodes
            for name in private_names(node)
            if name not in ours and not name.startswith("_graphsync")
        ]
        found += [
            f"{path} imports {'.'.join(name)}"
            for path in trees
            for name in imported(SOURCE / path)
            if name[0].startswith("tensorflow") and name[1:2] not in ([], ["compat"])
        ]
        self.assertEqual(found, [])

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
