"""What the tests share: a base class, and ways to run programs in real processes."""

import contextlib
import ctypes
import importlib.util
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

import graphsync as gs
from graphsync import testing
from graphsync.cluster import addresses
from graphsync.cluster.mpirun import find_mpirun
from graphsync.runtime import api
from graphsync.util.log import logger

tf.disable_v2_behavior()
tf.logging.set_verbosity(tf.logging.ERROR)

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
eager_mode = context.eager_mode
_LEVEL = os.environ.get("GRAPHSYNC_SLOW_TESTS")
slow = unittest.skipUnless(_LEVEL, "set GRAPHSYNC_SLOW_TESTS=1")
# For tests that need many gigabytes, or that give a launch to a case which another test has too.
exhaustive = unittest.skipUnless(_LEVEL == "all", "set GRAPHSYNC_SLOW_TESTS=all")


class TestCase(testing.TestCase):
    def assertClose(self, actual, expected, tolerance=1e-5):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)

    def assertSame(self, actual, expected):
        np.testing.assert_array_equal(actual, expected)
        self.assertEqual(np.shape(actual), np.shape(expected))

    def assertSameEverywhere(self, value):
        self.assertLen(set(gs.allgather_object(np.asarray(value).tobytes())), 1)


def everywhere(**options):
    """Makes each test that a class inherits a multiprocess test."""

    def decorate(cls):
        for name in dir(cls):
            if name.startswith("test"):
                setattr(cls, name, testing.multiprocess(**options)(getattr(cls, name)))
        return cls

    return decorate


def rejoin(**options):
    """Starts another job in the same processes."""
    gs.shutdown()
    api.forget()
    tf.reset_default_graph()
    gs.init(**options)


@contextlib.contextmanager
def eager_mode_disabled_late():
    """Leaves what `list_physical_devices(); disable_eager_execution()` leaves in a new process."""
    switches = context.context().context_switches
    switches.push(False, context.eager_mode, None)
    try:
        yield
    finally:
        switches.pop()


@contextlib.contextmanager
def warnings(case, *patterns, rank=0):
    """The worker of that rank logs exactly these, and the others nothing."""
    with mock.patch.object(logger, "warning") as warning:
        yield
    said = [call[0][0] % call[0][1:] for call in warning.call_args_list]
    case.assertEqual(len(said), len(patterns) * (gs.rank() == rank), said)
    for message, pattern in zip(said, patterns):
        case.assertRegex(message, pattern)


def has_estimator():
    return importlib.util.find_spec("tensorflow_estimator") is not None


def threads(count):
    return tf.ConfigProto(inter_op_parallelism_threads=count, use_per_session_threads=True)


def mine(batch):
    """This worker's share of a batch."""
    return batch[gs.rank() :: gs.size()]


def resident_mb():
    ctypes.CDLL(None).malloc_trim(0)  # Each thread's arena keeps tens of MB that are free.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def thread_count():
    return len(os.listdir("/proc/self/task"))


@contextlib.contextmanager
def free_addresses(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(addresses.reserve_port()) for _ in range(count)]
        yield [f"localhost:{holder.getsockname()[1]}" for holder in sockets]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, path.read_text().split()):
                found += [child, *descendants(child)]
    return found


class Process:
    """A command with its output in a file. It and its children end with the `with` block."""

    def __init__(self, command, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile()
        # Unbuffered, Python writes a line in pieces, and those of several ranks mix. So a program
        # flushes what must be seen before it exits.
        base = dict(os.environ, PYTHONUNBUFFERED="", TF_CPP_MIN_LOG_LEVEL="2")
        base["PATH"] = os.path.dirname(sys.executable) + os.pathsep + base["PATH"]
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env={**base, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace").replace("\0", "")

    @property
    def status(self):
        return self.popen.returncode

    def wait(self, timeout=120):
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None
        self.ended_at = time.time()
        return self

    def wait_for(self, text, count=1, timeout=120):
        deadline = time.monotonic() + timeout
        while True:
            ended = self.popen.poll() is not None
            if self.output.count(text) >= count:
                return self.output
            if ended or time.monotonic() > deadline:
                raise AssertionError(f"never printed {text!r}:\n{self.output}")
            time.sleep(0.05)

    def succeeded(self):
        assert self.status == 0, f"exited with {self.status}:\n{self.output}"
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            for pid in [*descendants(self.popen.pid), self.popen.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.popen.wait()


def run(command, timeout=120, **options):
    with Process(command, **options) as process:
        return process.wait(timeout)


def line_of(path, pattern):
    """As "train.py:41", for the first line that matches."""
    lines = enumerate(Path(path).read_text().splitlines(), 1)
    return next(f"{Path(path).name}:{number}" for number, line in lines if re.search(pattern, line))


def python(*words):
    return [sys.executable, *words]


def mpirun(count, *words):
    return find_mpirun().command(count) + python(*words)


def tcp_bytes():
    """What this process has sent and received on the TCP connections that it has now."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError, struct.error):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # Acknowledged, and received.
    return total
