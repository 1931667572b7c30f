"""NCCL and the choice of cards, on the simulated GPUs of gpu_rig/."""

import ctypes
import ctypes.util
import functools
import importlib.util
import os
import re
import shutil
import tempfile
import unittest
from pathlib import Path

import ray_test
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized
from check import check_test

from graphsync import compat, testing
from graphsync.cluster import gpus
from graphsync.transport import cuda, libnccl

RIG = support.ROOT / "tests" / "gpu_rig"
SCENARIOS = support.PROGRAMS / "gpu_scenarios.py"
NAMES = re.findall(r"@case\ndef (\w+)", SCENARIOS.read_text())
HEADERS = Path(tf.sysconfig.get_include())
needs_cuda_build = unittest.skipUnless(
    tf.test.is_built_with_cuda() and compat.VERSION >= (2, 15),
    "the simulated GPUs need a TensorFlow that is built for CUDA 12",
)


@functools.lru_cache(maxsize=None)
def built_rig():
    folder = tempfile.TemporaryDirectory()
    support.run([RIG / "build.sh", folder.name]).succeeded()
    return folder


class RigCase(support.TestCase):
    def environment(self, nccl=True, **more):
        folder, self.log = built_rig().name, Path(self.create_tempfile())
        return {
            "LD_LIBRARY_PATH": f"{folder}:{folder}/nccl" if nccl else folder,
            "MOCK_GPU_LOG": str(self.log),
            "PYTHONPATH": os.pathsep.join(map(str, [support.ROOT, RIG.parent, support.PROGRAMS])),
            **more,
        }


@needs_cuda_build
class TensorFlowTest(RigCase):
    @support.slow
    def test_collectives(self):
        env = self.environment(MOCK_GPU_CARDS="4")
        program = support.python(support.PROGRAMS / "gpu_cases.py")
        self.assertRegex(support.run(program, 400, env=env).succeeded(), r"Ran \d\d tests.*\s+OK\n")

    @support.slow
    def test_scenarios_under_tf_config(self):
        output = support.run(support.python(SCENARIOS), 400, env=self.environment()).succeeded()
        for name in set(NAMES) - {"no_libnccl"}:
            second = "-9" if name.endswith("_peer") else "0"
            self.assertRegex(output, f"(?s)HELD {name}\n.*ENDED {name} 0 {second}\n")

    @support.slow
    def test_without_nccl(self):
        if importlib.util.find_spec("nvidia") or ctypes.util.find_library("nccl"):
            self.skipTest("this machine has an NCCL of its own")
        command = support.mpirun(2, SCENARIOS, "no_libnccl")
        self.assertIn("HELD", support.run(command, env=self.environment(nccl=False)).succeeded())

    @parameterized.parameters("first_steps", "late_visible_devices", "horovod_gpu")
    @support.slow
    def test_scenarios_under_mpi(self, name):
        command = support.mpirun(2, SCENARIOS, name)
        self.assertIn("HELD", support.run(command, env=self.environment()).succeeded())

    @support.slow
    def test_the_example(self):
        command = support.mpirun(2, support.ROOT / "examples" / "train.py", "--steps=30")
        output = support.run(command, env=self.environment()).succeeded()
        self.assertRegex(output, "(?s)gradients by nccl.*test accuracy")
        self.assertEqual(self.log.read_text().count("ncclAllReduce count=669706"), 2 * 30)

    @parameterized.parameters(("1", "01"), ("2,3", "23"), ("visible", "02"), ("-1", ""))
    @support.slow
    def test_auto_gives_each_worker_a_card_that_the_script_allows(self, choice, cards):
        words = ["run", "-n", 2, "--auto", "--always-split", support.PROGRAMS / "gpu_unedited.py"]
        env = self.environment(MOCK_GPU_CARDS="4", MOCK_GPU_DELAY_US="0")
        output = support.run(support.python("-m", "graphsync", *words, choice), env=env).succeeded()
        self.assertEqual(output.count("4 of 4 runs were split"), 3, output)
        self.assertNotIn("through the host", output)
        log = self.log.read_text()
        self.assertCountEqual(re.findall(r"context card=(\d)", log), cards)
        if cards:
            steady = log.partition("STEADY")[2]
            self.assertEqual(steady.count("ncclReduceScatter"), 2 * 2)
            # Neither a weight nor a table moves, and no size waits for a card.
            self.assertNotRegex(steady, r"(up|down)load bytes=\d{5}|kernel .*(Cast|cast|Range)")
            largest = max(map(int, re.findall(r"alloc card=\d bytes=(\d+)", log)))
            self.assertLess(largest, 64 << 20, "memory growth was not kept")

    def run_too_large(self, way, *words):
        command = support.python(*words, support.PROGRAMS / "gpu_too_large.py", way)
        return support.run(command, 240, env=self.environment(MOCK_GPU_DELAY_US="0"))

    @support.exhaustive
    def test_without_auto_the_scripts_that_are_too_large_die(self):
        for way in ("step", "variables"):
            self.assertIn("ResourceExhaustedError", self.run_too_large(way).output)

    @parameterized.parameters(
        ("step", 1, r"2 of 2 runs took their rows in \d+ parts"),
        ("underestimated", 1, "after 1 failed allocation, which cost no batch"),
        ("variables", 2, "split over 2 workers, and had 18 variables in shares"),
    )
    @support.slow
    def test_auto_fits_what_is_too_large_for_a_card(self, way, workers, report):
        words = ["-m", "graphsync", "run", "-n", workers, "--auto"]
        output = self.run_too_large(way, *words).succeeded()
        self.assertRegex(output, f"(?s)trained.*{report}")
        if workers > 1:
            self.assertNotIn("through the host", output)
            self.assertRegex(self.log.read_text(), "(?s)ncclAllGather.*ncclReduceScatter")

    @support.slow
    def test_a_worker_keeps_to_its_limit_on_a_card(self):
        words = ["-m", "graphsync", "run", "-n", 1, "--auto", "--memory=200M"]
        self.assertIn("trained", self.run_too_large("step", *words).succeeded())
        allocated = re.findall(r"alloc card=0 bytes=(\d+)", self.log.read_text())
        self.assertBetween(sum(map(int, allocated)), 100 << 20, 200 << 20)

    @support.slow
    def test_a_sharded_job_goes_on_after_a_kill(self):
        words = ["run", "--min-workers", 2, support.PROGRAMS / "gpu_restart.py"]
        job = support.run(support.python("-m", "graphsync", *words), env=self.environment())
        self.assertEqual(job.succeeded().count("from step 2 by nccl"), 2, job.output)
        log = self.log.read_text()
        self.assertCountEqual(re.findall(r"context card=(\d)", log), "0101")
        self.assertEqual(
            ("ncclReduceScatter" in log, "ncclAllReduce count=1000" in log), (True, False)
        )

    @parameterized.parameters("one_gpu", "host", "")
    @support.slow
    def test_check(self, mistake):
        check_test.assert_finds(self, mistake.split(), self.environment())

    @unittest.skipUnless(importlib.util.find_spec("ray"), "needs Ray")
    @support.slow
    def test_ray(self):
        output = ray_test.run_offline(self, support.PROGRAMS / "gpu_actors.py", self.environment())
        self.assertIn("trained by nccl nccl", output)

    @support.slow
    def test_the_doctor(self):
        command = support.python("-m", "graphsync", "doctor")
        output = support.run(command, 300, env=self.environment()).succeeded()
        self.assertRegex(output, r"ok +GPUs +2, driver 555.42.06\nok +NCCL +2.30.7")
        self.assertRegex(output, "nccl job +2 workers, right sum")
        self.assertRegex(output, "worker 1: Mock card 1, .*events")

    @support.slow
    def test_the_benchmark(self):
        words = ["--gpu", "--ranks", 2, "--repeats", 1, "--workloads", "4 x 256"]
        command = support.python(support.ROOT / "benchmarks" / "allreduce.py", *words)
        output = support.run(command, 300, env=self.environment(MOCK_GPU_DELAY_US="0")).succeeded()
        self.assertRegex(output, r"\| graphsync \| \d")
        self.assertIn("ncclAllReduce count=1024", self.log.read_text())


class TransportTest(RigCase):
    def test_its_check_needs_no_tensorflow_and_finds_the_pip_package(self):
        site = Path(self.create_tempdir())
        shutil.copytree(Path(built_rig().name, "nccl"), site / "nvidia" / "nccl" / "lib")
        (site / "tensorflow.py").write_text("raise ImportError")
        env = self.environment(nccl=False, PYTHONPATH=str(site), MOCK_GPU_CARDS="3")
        command = support.python("-m", "graphsync.transport.nccl_check")
        self.assertEqual(support.run(command, env=env).succeeded().count("\nok "), 10)

    def test_its_check_fails_without_the_stream_wait(self):
        text = "import graphsync.transport.nccl_check as c; c.cuda.Gpu.wait_for = print; c.main()"
        output = support.run(support.python("-c", text), env=self.environment()).succeeded()
        self.assertIn("FAIL", output)

    @support.slow
    def test_the_rig_notices_mistakes(self):
        support.run(support.python(RIG / "check_mocks.py"), env=self.environment()).succeeded()

    def test_visible_cards(self):
        cards = ["GPU-aa", "GPU-ab", "GPU-c"]
        for setting, visible in [
            (None, cards),
            ("", []),
            ("-1", []),
            ("2, 0", ["GPU-c", "GPU-aa"]),
            ("1,7,0", ["GPU-ab"]),
            ("GPU-ab,GPU-a", ["GPU-ab"]),
            ("MIG-1", None),
        ]:
            self.assertEqual(gpus._visible(cards, setting), visible, setting)


DESCRIBE = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
#define __CUDA_FP16_H__  // nccl.h uses nothing of these, and they need CUDA's compiler.
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <cuda.h>
#include <nccl.h>
#include <nvml.h>
#undef cuDeviceGetUuid
template <class T> void describe() {
  if constexpr (!std::is_pointer_v<T>) printf(" %zu", sizeof(T));
  else if constexpr (std::is_scalar_v<std::remove_pointer_t<T>>) printf(" *%zu", sizeof(*T()));
  else printf(" *");
}
template <class R, class... A> void show(const char *name, R (**)(A...)) {
  printf("%s", name), (describe<A>(), ...), puts("");
}
"""


def pattern(kind):
    """A void pointer may stand for any pointer. A pointer to a scalar must have its size."""
    if kind is ctypes.c_char_p:
        return r"\*1"
    if kind is ctypes.c_void_p or kind in map(ctypes.POINTER, [libnccl.UniqueId, libnccl.Config]):
        return r"\*\d*"
    if issubclass(kind, ctypes._Pointer):
        return rf"\*{ctypes.sizeof(kind._type_)}"
    return str(ctypes.sizeof(kind))


@unittest.skipUnless((HEADERS / "external/cuda_nccl").exists(), "this wheel has no nccl.h")
class DeclarationsTest(support.TestCase):
    """Against NVIDIA's own headers, so that the rig and graphsync cannot share a mistake."""

    def test_they_match(self):
        functions = {**cuda.DECLARATIONS, **libnccl.DECLARATIONS, **gpus.DECLARATIONS}
        constants = dict(cuda.CONSTANTS, ncclInProgress=libnccl.IN_PROGRESS)
        for name, _ in libnccl.Config._fields_:
            constants[f"offsetof(ncclConfig_t,{name})"] = getattr(libnccl.Config, name).offset
        constants.update({f"nccl{name.title()}": n for name, (n, _) in libnccl.TYPES.items()})
        names = {"mean": "avg", "product": "prod"}
        constants.update({f"nccl{names.get(op, op).title()}": n for op, n in libnccl.OPS.items()})
        lines = [f'show("{name}", (decltype(&{name}) *)0);' for name in functions]
        lines += [f'printf("{name} %d\\n", (int){name});' for name in constants]
        source = self.create_tempfile(
            "check.cc", "\n".join([DESCRIBE, "int main() {", *lines, "}"])
        )
        folders = ["external/cuda_nccl", "external/cuda_nvml", "third_party/gpus/cuda"]
        flags = [f"-I{HEADERS / folder / 'include'}" for folder in folders]
        program = source.full_path + ".out"
        support.run(["c++", "-std=c++17", *flags, source.full_path, "-o", program]).succeeded()
        found = dict(
            line.partition(" ")[::2] for line in support.run([program]).output.splitlines()
        )
        for name, kinds in functions.items():
            self.assertRegex(f"({found[name]})", rf"^\({' '.join(map(pattern, kinds))}\)$", name)
        self.assertEqual({name: int(found[name]) for name in constants}, constants)


if __name__ == "__main__":
    testing.main()
