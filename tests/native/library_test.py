"""The C library, reducing in place, and falling back to NumPy."""

import os
import shutil
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
from graphsync import compat, testing
from graphsync.native import loader
from graphsync.runtime import api
from graphsync.testing import multiprocess
from graphsync.util import arrays

needs_compiler = unittest.skipUnless(shutil.which("cc"), "needs a C compiler")
SOURCES = Path(loader.__file__).with_name("c")
SANITIZED = "-O2 -g -fsanitize=address,undefined -fno-sanitize-recover=all".split()
THREAD_SANITIZED = "-O2 -g -fsanitize=thread".split()
FIXED_ADDRESSES = ["setarch", "-R"]  # ThreadSanitizer cannot start under some kernels' random ones.
STRICT = "-std=c11 -Wall -Wextra -Wpedantic -Wconversion -Werror".split()


def uses_kernel():
    return api.current().group.engine.transport.kernel is not None


@needs_compiler
class KernelTest(support.TestCase):
    def compile(self, *words):
        output = Path(self.create_tempdir(), "built")
        support.run(["cc", *STRICT, *words, "-lm", "-o", output]).succeeded()
        return output

    @parameterized.parameters((SANITIZED, 10**6), (THREAD_SANITIZED, 50000))
    @support.slow
    def test_shared_memory_under_the_sanitizers(self, flags, steps):
        program = self.compile(support.PROGRAMS / "library_soak.c", *flags)
        for workers, count in [(2, steps), (3, steps // 20), (5, steps // 50)]:
            output = support.run([*FIXED_ADDRESSES, program, workers, count], 300).succeeded()
            self.assertIn("all results are right", output)

    @support.slow
    def test_the_native_path_under_thread_sanitizer(self):
        sources = [support.PROGRAMS / "path_soak.c", *SOURCES.glob("*.c")]
        command = [*FIXED_ADDRESSES, self.compile(*sources, *THREAD_SANITIZED), 20000]
        self.assertEqual(support.run(command, 300).succeeded().count("calls were native"), 2)

    @support.slow
    def test_the_ops_under_the_sanitizers(self):
        library = self.compile(*SOURCES.glob("*.c"), "-shared", "-fPIC", *SANITIZED)
        runtimes = [
            support.run(["cc", f"-print-file-name={name}"]).succeeded().strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
        command = support.python(support.PROGRAMS / "ops_soak.py", library)
        self.assertEqual(support.run(command, 300, env=env).succeeded().count("all is right"), 2)

    def test_a_library_that_is_missing_broken_or_wrong_is_not_used(self):
        text = (SOURCES / "arithmetic.c").read_text().replace("]) + widen", "]) - widen")
        wrong = [self.create_tempfile("wrong.c", text).full_path]
        wrong += [path for path in SOURCES.glob("*.c") if path.name != "arithmetic.c"]
        for path, reason in [
            ("/nonexistent.so", "not built"),
            (self.create_tempfile("text.so", "text").full_path, "does not load"),
            (
                self.compile(*wrong, "-I", SOURCES, "-shared", "-fPIC"),
                "fails its self-test",
            ),
        ]:
            with mock.patch.object(loader, "LIBRARY", str(path)):
                library, why = loader.find()
            self.assertIsNone(library)
            self.assertIn(reason, why)

    @parameterized.parameters(2, 3)
    def test_it_gives_numpys_bits_for_every_16_bit_value(self, workers):
        multiprocess(workers)(KernelTest.compare_with_numpy)(self)

    def compare_with_numpy(self):
        self.assertTrue(uses_kernel(), loader.find()[1])
        halves = [np.float16] + [tf.bfloat16.as_numpy_dtype] * (compat.VERSION > (1, 15))
        for dtype in [*halves, np.float32, np.float64]:
            width = np.dtype(dtype).itemsize
            given = [
                np.random.RandomState(r)
                .permutation(np.arange(1 << 18).astype(np.uint16))
                .view(dtype)
                for r in range(gs.size())
            ]
            for op, divisor in [("sum", 1), ("mean", gs.size())]:
                wanted = np.empty_like(given[0])
                with np.errstate(all="ignore"):
                    arrays.combine(given, "sum", divisor, wanted)
                    result = gs.allreduce(given[gs.rank()], op)
                    is_nan = np.isnan(wanted.astype(np.float64))
                    self.assertSame(np.isnan(result.astype(np.float64)), is_nan)
                self.assertSame(
                    result.view(f"u{width}")[~is_nan], wanted.view(f"u{width}")[~is_nan]
                )

    @multiprocess()
    def test_workers_that_differ_agree_on_numpy(self):
        with mock.patch.dict(os.environ, GRAPHSYNC_KERNEL=str(1 - gs.rank())):
            with mock.patch("graphsync.util.log.logger.warning") as warning:
                support.rejoin()
        self.assertFalse(uses_kernel())
        self.assertEqual("turns it off" in str(warning.call_args), gs.is_chief())
        self.assertSame(gs.allreduce(np.ones(100000), "sum"), np.full(100000, 2))

    @multiprocess()
    def test_a_failure_in_the_middle_of_a_sum_reaches_the_other(self):
        if gs.is_chief():
            self.enter_context(mock.patch.object(loader.Kernel, "reduce", side_effect=MemoryError))
        self.assertRaisesRegex(
            gs.PeerFailedError, "worker 0 .*MemoryError", gs.allreduce, np.ones(100000)
        )


class InPlaceTest(support.TestCase):
    @parameterized.parameters(([50000],), ([250, 200],))
    @multiprocess()
    def test_what_others_still_need_is_never_overwritten(self, shape):
        ones = np.ones(shape, np.float32)
        # TensorFlow adopts a feed that is aligned.
        mine = arrays.aligned_bytes(ones.nbytes).view(np.float32).reshape(shape)
        mine[:] = 1
        fed = tf.placeholder(tf.float32, ones.shape)
        made = [tf.Variable(ones, use_resource=kind) for kind in (False, True)]
        computed = made[0] * 1.5 - 0.5
        given = [tf.constant(ones), tf.ones(ones.shape), fed, *made, computed, computed]
        totals = gs.reduce_gradients(given, "sum") + [gs.allreduce(value, "sum") for value in given]
        with tf.control_dependencies(totals):
            afterwards = [tf.convert_to_tensor(value) * 3 for value in given]
        with tf.Session() as sess:
            gs.initialize(sess)
            for _ in range(3):
                results, originals = sess.run([totals, afterwards], {fed: mine})
                self.assertSame(results, [2 * ones] * 14)
                self.assertSame(originals, [3 * ones] * 7)
        self.assertSame(mine, ones)

    @multiprocess()
    def test_a_gradient_that_nobody_else_needs_is_reduced_where_it_is(self):
        gradient = tf.random_uniform([50000], name="gradient")
        corner = tf.reshape(gs.reduce_gradients([gradient])[0], [-1, 2], name="result")
        metadata = tf.RunMetadata()
        with tf.Session(config=support.threads(1)) as sess:
            sess.run(corner, options=tf.RunOptions(trace_level=3), run_metadata=metadata)
        nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
        born, result = [
            node.output[0].tensor_description.allocation_description.ptr
            for name in ("gradient/RandomUniform", "result")
            for node in nodes
            if node.node_name == name
        ]
        self.assertTrue(born)
        self.assertEqual(result, born)


if __name__ == "__main__":
    testing.main()
