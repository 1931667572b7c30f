"""graphsync run and graphsync doctor."""

import contextlib
import io
import json
import os
import random
import shlex
import signal
from pathlib import Path
from unittest import mock

import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import testing
from graphsync.cli import examination, hosts, task
from graphsync.cli.discovery import Discovery
from graphsync.cli.main import main
from graphsync.transport import segment

ECHO = support.PROGRAMS / "echo.py"


def graphsync(*words):
    return support.python("-m", "graphsync", *words)


def in_process(*words):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        return main([str(word) for word in words]), text.getvalue()


class RunTest(support.TestCase):
    def test_a_progress_bar_shows_as_it_goes(self):
        seen = Path(self.create_tempdir(), "seen")
        script = self.create_tempfile(
            "bar.py",
            "import os, sys, time\n"
            "print('\\r10%\\r20%', end='', file=sys.stderr)\n"
            "while not os.path.exists(sys.argv[1]): time.sleep(0.05)\n"
            "print(' done', file=sys.stderr)",
        ).full_path
        with support.Process(
            support.python("-m", "graphsync", "run", "-n", 1, script, seen)
        ) as job:
            job.wait_for("[worker 0] 20%", timeout=30)
            seen.touch()
            self.assertIn("[worker 0] 20% done\n", job.wait().succeeded())

    @parameterized.parameters(signal.SIGTERM, signal.SIGINT)
    @support.slow
    def test_arguments_tags_and_signals(self, number):
        words = [
            "wait",
            "-n",
            "9",
            ":",
            "--mca",
            "a",
            "b",
            "",
            "two words",
            "$(echo x); *",
            "'\"\n",
            "é",
            "--",
        ]
        with support.Process(graphsync("run", "-n", 3, "--num-ps", 1, ECHO, *words)) as process:
            process.wait_for("to stderr", 3)
            process.popen.send_signal(number)
            output = process.wait(30).output
        self.assertEqual(process.status, 128 + number)
        for name in ("worker 0", "worker 1", "ps 0"):
            self.assertIn(f"[{name}] of 3, 1 ps: {json.dumps(words)}\n", output)
            self.assertIn(f"[{name}] saved after {number.name}\n", output)

    @support.slow
    def test_a_log_for_each_task(self):
        folder = Path(self.create_tempdir(), "my logs")
        script = support.ROOT / "launchers" / "one_host.sh"
        output = support.run([script, 2, "--log-dir", folder, ECHO]).succeeded()
        self.assertNotIn("to stderr", output)
        for name in ("worker-0.log", "worker-1.log"):
            self.assertEqual((folder / name).read_text(), "of 2, None ps: []\nto stderr\n")

    @support.slow
    def test_restarts_end_with_the_weights_of_an_unbroken_run(self):
        folder = self.create_tempdir().full_path
        words = [
            "run",
            "-n",
            3,
            "--num-ps",
            1,
            "--max-restarts",
            2,
            support.PROGRAMS / "restartable.py",
        ]
        output = support.run(graphsync(*words, folder), 300).succeeded()
        self.assertRegex(output, r"(?s)step 0.*restart 1 of 2.*step 2.*restart 2 of 2.*step 6")
        w, velocity = 1.0, 0.0
        for step in range(10):
            velocity = 0.5 * velocity + 2 * w - step
            w -= 0.1 * velocity
        self.assertClose(tf.train.load_variable(folder, "w"), w)

    def test_a_dry_run_prints_a_command_that_works(self):
        status, text = in_process("run", "-np", 2, "--dry-run", "--no-tag", ECHO, "a b")
        self.assertEqual(status, 0)
        self.assertEqual(support.run(["env", *shlex.split(text)]).succeeded().count('["a b"]'), 2)

    def test_a_module_and_variables(self):
        folder = self.create_tempdir()
        folder.create_file(
            "tool/main.py", "import os, sys; print(sys.argv[1:], os.environ['A'], os.environ['B'])"
        )
        words = ["run", "-n", 1, "-x", "A", "-x", "B=$(b) c", "-m", "tool.main", "-n", "--", "-x"]
        output = support.run(graphsync(*words), cwd=folder, env={"A": "a"}).succeeded()
        self.assertIn("['-n', '--', '-x'] a $(b) c", output)

    def test_each_host_keeps_its_own_gpus(self):
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="3", SETTING="1"):
            for flags in ([], ["-x", "CUDA_VISIBLE_DEVICES"]):
                text = in_process("run", "--dry-run", "-H", "a,b", *flags, ECHO)[1]
                self.assertEqual(("SETTING" in text, "CUDA_VISIBLE" in text), (True, bool(flags)))

    @support.slow
    def test_the_stand_in_under_plain_mpirun(self):
        text = "import horovod.tensorflow as hvd; hvd.init(); print(hvd.__name__, hvd.size())"
        script = self.create_tempfile("train.py", text).full_path
        command = support.mpirun(2, "-m", "graphsync", "exec", "--as-horovod", script)
        self.assertEqual(support.run(command).succeeded().count("graphsync.horovod 2"), 2)

    @parameterized.parameters(
        (["-n", 2, "-x", "a b", ECHO], "NAME=VALUE"),
        (["-n", 2], "name the script"),
        (["-n", 2, "missing.py"], "no script 'missing.py'"),
        ([ECHO], "how many"),
        (["-n", 1, "--num-ps", 1, ECHO], "-n 2 or more"),
        (["-n", 3, "-H", "a:1,b:1", ECHO], "2 slots"),
        (["-H", "a;true", ECHO], "not 'a;true'"),
        (["-H", "localhost,2", ECHO], "2 is no host"),
        (["-H", ECHO, ECHO], "use --hostfile"),
        (["--hostfile", "missing", ECHO], "cannot read the hostfile missing"),
        (["-n", 1, "--mpirun", "nonesuch", ECHO], "found no nonesuch"),
    )
    def test_mistakes_are_named(self, words, message):
        status, text = in_process("run", "--dry-run", *words)
        self.assertEqual(status, 2)
        self.assertIn(message, text)

    def test_any_argument_survives_encoding(self):
        choices = random.Random(0)
        for _ in range(500):
            word = os.fsdecode(
                bytes(choices.randrange(1, 256) for _ in range(choices.randrange(9)))
            )
            self.assertRegex(task.encode(word), r"^\+[\w%/=,@.~-]*$")
            self.assertEqual(task._decode(task.encode(word)), word)


class HostsTest(support.TestCase):
    @parameterized.parameters(
        b"a slots=2\nb slots=1\n",
        b"a:2\nb:1",
        b"a\na\nb 1\n",
        b"\xef\xbb\xbf# GPUs\r\n\r\n  a\tslots = 2 max_slots=4 # new\r\nb slots=1\r\nc slots=0\r\n",
        "a:2\r\nb:1\r\n".encode("utf-16"),
    )
    def test_hostfiles(self, content):
        path = self.create_tempfile(content=content, mode="wb").full_path
        self.assertEqual(hosts.spread(hosts.from_file(path), None), {"a": 2, "b": 1})

    def test_a_wrong_line_is_named(self):
        path = self.create_tempfile(content="a\n-oProxyCommand=x\n").full_path
        self.assertRaisesRegex(gs.SetupError, "line 2", hosts.from_file, path)

    def test_spreading(self):
        self.assertEqual(
            hosts.spread(hosts.from_text("a max_slots=1,b max_slots=3"), 4), {"a": 1, "b": 3}
        )
        self.assertEqual(hosts.from_text("Me@node,Me@NODE"), {"Me@node": 2})
        self.assertEqual(hosts.spread(hosts.from_text("a, b"), 5), {"a": 3, "b": 2})
        self.assertEqual(hosts.spread(hosts.from_text("a:4,b:4,c:4"), 5), {"a": 4, "b": 1})


class SchedulersTest(support.TestCase):
    def test_a_host_that_a_discovery_script_prints_twice_counts_once(self):
        script = Path(self.create_tempdir(), "hosts.sh")
        script.write_text("printf 'a:2\\nb\\na:2\\nb\\n'")
        script.chmod(0o755)
        self.assertEqual(Discovery(str(script), 3).ask(), {"a": 2, "b": 3})

    @parameterized.parameters(("4", " --cpus-per-task=4 "), ("", "pmix --kill"))
    def test_the_slurm_script_passes_the_cores_on(self, cores, wanted):
        srun = Path(self.create_tempdir(), "srun")
        srun.write_text('#!/bin/sh\necho "$@"\n')
        srun.chmod(0o755)
        env = {"PATH": f"{srun.parent}:/usr/bin:/bin", "SLURM_CPUS_PER_TASK": cores}
        job = support.run([support.ROOT / "launchers" / "slurm.sh", "train.py"], env=env)
        self.assertIn(wanted, job.succeeded())


class StartTest(support.TestCase):
    @parameterized.parameters((2, 0), (1, 1))
    def test_an_mpirun_that_exits_with_0_is_believed_only_if_every_task_did(self, ended, status):
        marks = [r"started 0", r"started 1", *(f"succeeded {rank}" for rank in range(ended))]
        text = "".join(rf"a\036graphsync:{mark}\n" for mark in marks)
        fake = Path(self.create_tempdir(), "mpirun")
        fake.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec echo HYDRA 4.0\nprintf "{text}" >&2'
        )
        fake.chmod(0o755)
        job = support.run(support.python("-m", "graphsync", "run", "-n", 2, "--mpirun", fake, ECHO))
        self.assertEqual(
            (job.status, job.output.partition("graphsync")[0]), (status, "a" * len(marks))
        )

    def test_the_launcher_does_not_import_tensorflow(self):
        words = ["-X", "importtime", "-m", "graphsync", "run", "-n", 2, "--dry-run", ECHO]
        self.assertNotIn("tensorflow", support.run(support.python(*words)).succeeded())


class DoctorTest(support.TestCase):
    def test_the_advice_on_shared_memory_suits_nccl(self):
        with mock.patch.object(segment, "DIRECTORY", "/nonexistent"):
            self.assertIn("--shm-size=1g --ulimit memlock=-1", str(examination._shared_memory()))

    @support.slow
    def test_a_healthy_machine(self):
        status, text = in_process("doctor")
        self.assertEqual(status, 0, text)
        for backend in ("shm", "mpi", "grpc"):
            self.assertRegex(text, rf"ok +{backend} job +2 workers, right sum, [\d.]+ GB/s")

    def test_a_launcher_that_does_not_match(self):
        fake = Path(self.create_tempdir(), "mpirun")
        fake.write_text(
            '#!/bin/sh\n[ "$1" = --version ] && exec echo HYDRA 4.0\nshift 2; "$@"; "$@"\n'
        )
        fake.chmod(0o755)
        status, text = in_process("doctor", "--mpirun", fake)
        self.assertEqual(status, 1)
        self.assertRegex(
            text, r"FAIL +launcher .* does not match mpi4py.*\n +fix: +Use the mpirun of"
        )


if __name__ == "__main__":
    testing.main()
