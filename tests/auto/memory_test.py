"""--auto --memory and `graphsync plan`, in real processes that are held to a real limit."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

from auto.auto_test import auto, printed
from graphsync import compat, testing
from graphsync.auto.room import Limit
from graphsync.cluster import memory
from graphsync.util import byte_sizes
from graphsync.util.base_errors import SetupError

SCRIPT = support.PROGRAMS / "too_large.py"


def numbers(output, label):
    return list(map(float, printed(output, label)[0].split()))


@functools.lru_cache(maxsize=None)
def plain(way):
    """Its output, and its folder."""
    folder = tempfile.TemporaryDirectory()
    return support.run(support.python(SCRIPT, way, folder.name)).succeeded(), folder


def plan(*words):
    return support.run(support.python("-m", "graphsync", "plan", *words))


class SizesTest(support.TestCase):
    @parameterized.parameters(
        ("1500M", 1500 << 20), ("12g", 12 << 30), ("11.5GiB", 23 << 29), (" 4 gB", 4 << 30)
    )
    def test_as_people_write_them(self, text, nbytes):
        self.assertEqual(byte_sizes.parse(text, "--memory"), nbytes)

    @parameterized.parameters("12", "", "G", "-4G", "1,5G", "12 gigs", "1e3M", "0G", "4k")
    def test_any_other_is_refused_by_name(self, text):
        with self.assertRaisesRegex(SetupError, f"--memory(?=.*{re.escape(text)}).*1500M"):
            byte_sizes.parse(text, "--memory")

    def test_advice_is_rounded_up(self):
        for nbytes in np.random.RandomState(0).lognormal(21, 2, 200) + 2**20:
            self.assertBetween(byte_sizes.parse(byte_sizes.as_option(nbytes), "") + 1, nbytes, 1e99)

    @parameterized.parameters(
        ("memory.max", "memory.current", "inactive_file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    )
    def test_a_cgroups_cache_counts_as_free(self, limit, usage, cache):
        folder = Path(self.create_tempdir())
        self.assertEqual(memory.free_in_cgroup(folder), float("inf"))
        for name, text in [(limit, "1000"), (usage, "900"), ("memory.stat", f"rss 5\n{cache} 300")]:
            (folder / name).write_text(text + "\n")
        self.assertEqual(memory.free_in_cgroup(folder), 400)
        (folder / limit).write_text("max\n")
        self.assertEqual(memory.free_in_cgroup(folder), float("inf"))


class PoolTest(support.TestCase):
    @parameterized.parameters((True, 300), (False, 0))
    def test_what_a_split_frees_is_room_though_the_allocator_keeps_it(self, has_pool, gained):
        self.enter_context(mock.patch.object(compat, "has_cpu_pool", lambda: has_pool))
        self.enter_context(mock.patch.object(memory, "resident_bytes", lambda: 10_000))
        limit = Limit(1 << 30, 1)
        with tf.Session(graph=tf.Graph()) as sess:
            before = limit.read(sess).used
            limit.note_freed(300)
            self.assertEqual(before - limit.read(sess).used, gained)
            limit.note_freed(-300)
            self.assertEqual(limit.read(sess).used, before)


class LimitTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = self.create_tempdir().full_path

    def limit(self, way, megabytes):
        """So much above what the script has before its first run."""
        return int(numbers(plain(way)[0], "start")[0]) + megabytes

    def assertTrainsWithin(self, limit, workers, way, wanted):
        command = auto(workers, f"--memory={limit}M", SCRIPT, way, self.folder)
        output = support.run(command, 240).succeeded()
        self.assertClose(numbers(output, "loss"), numbers(wanted, "loss"))
        self.assertLessEqual(numbers(output, "peak")[0], limit)
        self.assertGreater(numbers(wanted, "peak")[0], limit)
        return output

    def assertSameTable(self, folder):
        ours, theirs = (tf.train.load_variable(f, "table") for f in (self.folder, folder))
        self.assertLess(np.abs(ours - theirs).max(), 1e-5)

    @support.slow
    def test_a_later_and_longer_batch_is_taken_in_parts(self):
        wanted, folder = plain("rows")
        output = self.assertTrainsWithin(self.limit("rows", 220), 1, "rows", wanted)
        line = support.line_of(SCRIPT, "The step")
        self.assertRegex(
            output, rf"{line}: to fit in \d+ MB, 1 of 4 runs took their rows in \d+ parts"
        )
        self.assertSameTable(folder.name)

    @support.slow
    def test_a_refusal_says_what_would_be_enough_and_that_is(self):
        command = auto(1, f"--memory={self.limit('rows', 110)}M", SCRIPT, "rows", self.folder)
        job = support.run(command)
        self.assertEqual(job.status, 1, job.output)
        self.assertRegex(
            job.output, r"(?s)does not fit in .*the largest: table, 24 MB.*the most at"
        )
        (enough,) = re.findall(r"It needs --memory (\d+)M", job.output)
        self.assertTrainsWithin(int(enough), 1, "rows", plain("rows")[0])

    @support.slow
    def test_a_table_that_is_larger_than_the_room_is_split_saved_and_restored(self):
        (wanted, folder), limit = plain("table"), self.limit("table", 320)
        job = support.run(auto(1, f"--memory={limit}M", SCRIPT, "table", self.folder))
        self.assertRegex(job.output, r"(?s)the variables do not fit.*or 2 workers")
        self.assertIn("1 variable in shares", self.assertTrainsWithin(limit, 2, "table", wanted))
        self.assertSameTable(folder.name)
        # Each now goes on from the other's checkpoint.
        ours, self.folder = self.folder, self.create_tempdir().full_path + "/plain"
        shutil.copytree(folder.name, self.folder)
        tf.train.update_checkpoint_state(self.folder, self.folder + "/model")
        wanted = support.run(support.python(SCRIPT, "table", ours)).succeeded()
        self.assertTrainsWithin(limit, 3, "table", wanted)
        self.assertSameTable(ours)


class PlanTest(support.TestCase):
    def test_it_predicts_each_size_and_writes_nothing(self):
        folder = Path(self.create_tempdir())
        output = plan("-n", 6, "--cards", "--memory=300M", "--json", SCRIPT, "table", folder)
        found = json.loads(re.search(r"(?ms)^\{.*^\}", output.succeeded()).group())
        self.assertEqual(found["step"], support.line_of(SCRIPT, "The step"))
        rows = [(p["workers"], p["fits"], p["split_variables"]) for p in found["plans"]]
        self.assertEqual(rows, [(1, False, []), *((n, True, ["table"]) for n in (2, 4, 6))])
        self.assertBetween(found["plans"][2]["peak_bytes"] / (1_500_000 * 256 / 4), 1, 1.1)
        self.assertEmpty(list(folder.iterdir()))

    @support.slow
    def test_a_model_that_is_larger_than_this_machine_is_not_allocated(self):
        script = self.create_tempfile(
            "huge.py",
            "import numpy as np, tensorflow.compat.v1 as tf\n"
            "tf.disable_v2_behavior()\n"
            "x = y = tf.placeholder(tf.float32, [None, 50000])\n"
            "for layer in range(40):\n"
            "    y = tf.tanh(y @ tf.get_variable(f'w{layer}', [50000, 50000]))\n"
            "step = tf.train.get_or_create_global_step()\n"
            "train = tf.train.AdamOptimizer().minimize(tf.nn.l2_loss(y), step)\n"
            "with tf.train.MonitoredTrainingSession() as sess:\n"
            "    sess.run(y, {x: np.ones([2, 50000])})\n"
            "    sess.run(train, {x: np.ones([128, 50000])})\n",
        )
        output = plan("-n", 64, "--cards", "--memory=80G", script.full_path).succeeded()
        self.assertRegex(output, r"\n +8 .* does not fit\n")
        self.assertRegex(output, r"\n +64 +2% +\d\d\.\d GB .* 120 \(1,117.6 GB\) .* s\n")

    def test_bad_arguments(self):
        for words, message in [
            (["-n", 2, "--memory", "lots", SCRIPT], "--memory takes a size.*'lots'"),
            (["-n", 2, "--cards", SCRIPT], "add --memory"),
        ]:
            job = plan(*words)
            self.assertEqual(job.status, 2)
            self.assertRegex(job.output, message)


if __name__ == "__main__":
    testing.main()
