"""Installing, from a wheel and from a git URL, and training outside the checkout."""

import shutil
import sys
import zipfile
from pathlib import Path

import support
from absl.testing import parameterized

from graphsync import testing

WHERE = "import graphsync.native.loader as k; print(k.__file__, k.find()[1])"


@support.slow
class PackageTest(support.TestCase):
    @parameterized.parameters("wheel", "git, with no compiler")
    def test_it_installs_and_trains(self, way):
        folder = Path(self.create_tempdir())
        source, site = folder / "source", folder / "site"
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(support.ROOT / "graphsync", source / "graphsync", ignore=ignored)
        for name in ("setup.py", "pyproject.toml", "README.md"):
            shutil.copy(support.ROOT / name, source)
        pip, env = [sys.executable, "-m", "pip"], {}
        if way == "wheel":
            support.run([*pip, "wheel", "--no-deps", "-w", folder, source], 300).succeeded()
            (package,) = folder.glob("*.whl")
            self.assertIn(
                "graphsync/horovod/stand_in/horovod/__init__.py",
                zipfile.ZipFile(package).namelist(),
            )
        else:
            git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
            for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
                support.run(git + words).succeeded()
            package, env = f"git+file://{source}", {"CC": "false"}
        support.run(
            [*pip, "install", "--no-deps", "--target", site, package], 300, env=env
        ).succeeded()

        outside = {"cwd": folder, "env": {"PYTHONPATH": str(site)}}
        output = support.run(support.python("-c", WHERE), **outside).succeeded()
        self.assertRegex(
            output, f"{site}.*" + ("passes its self-test" if way == "wheel" else "not built")
        )
        train = [support.ROOT / "examples" / "train.py", "--steps=100"]
        command = support.python(site / "bin" / "graphsync", "run", "-n", 2, *train)
        self.assertRegex(support.run(command, **outside).succeeded(), r"test accuracy: 0\.[89]")


if __name__ == "__main__":
    testing.main()
