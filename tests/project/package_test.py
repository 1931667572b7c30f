"""Installing from the wheel, the sdist and a git URL, and training outside the checkout."""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

import support
from absl.testing import parameterized

from graphsync import testing

WHERE = "import graphsync.native.loader as k; print(k.__file__, k.find()[1])"


@functools.lru_cache(maxsize=None)
def distributions():
    folder = tempfile.TemporaryDirectory()
    support.run([support.ROOT / "launchers" / "dist.sh", folder.name], 400).succeeded()
    return folder


def repository(folder):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(support.ROOT / "graphsync", folder / "graphsync", ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(support.ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        support.run(git + words).succeeded()
    return f"git+file://{folder}"


@support.slow
class PackageTest(support.TestCase):
    @parameterized.named_parameters(
        ("wheel", "*-py3-none-manylinux*.whl", "false", "passes its self-test"),
        ("sdist", "*.tar.gz", "cc", "passes its self-test"),
        ("git", None, "false", "not built"),
    )
    def test_it_installs_and_trains(self, pattern, compiler, library):
        folder = Path(self.create_tempdir())
        if pattern:
            (package,) = Path(distributions().name).glob(pattern)
        else:
            package = repository(folder / "source")
        site = folder / "site"
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package]
        support.run(install, 300, env={"CC": compiler}).succeeded()
        self.assertTrue((site / "graphsync/horovod/stand_in/horovod/__init__.py").exists())
        self.assertNotEmpty(list(site.glob("graphsync-*-info/**/LICENSE")))

        outside = {"cwd": folder, "env": {"PYTHONPATH": str(site)}}
        output = support.run(support.python("-c", WHERE), **outside).succeeded()
        self.assertRegex(output, f"{site}.*{library}")
        train = [support.ROOT / "examples" / "train.py", "--steps=100"]
        command = support.python(site / "bin" / "graphsync", "run", "-n", 2, *train)
        self.assertRegex(support.run(command, **outside).succeeded(), r"test accuracy: 0\.[89]")


if __name__ == "__main__":
    testing.main()
