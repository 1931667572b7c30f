"""What the benchmarks share: launching, timing and printing."""

from __future__ import annotations

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Sequence

import tensorflow.compat.v1 as tf

from graphsync.cluster import firewall, server
from graphsync.cluster.layout import split_address
from graphsync.cluster.mpirun import find_mpirun

MARK = "RESULT "
ON_GPU, THREADS = "BENCHMARK_ON_GPU", "BENCHMARK_INTER_OP_THREADS"


def one_thread() -> tf.ConfigProto:
    return tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)


def report(**fields: Any) -> None:
    sys.stdout.write(f"\n{MARK}{json.dumps(fields)}\n")
    sys.stdout.flush()


def collect(command: Sequence[str], **environment: str) -> list[dict[str, Any]]:
    """Runs a command, and returns what its processes have passed to `report`."""
    env = dict(os.environ, TF_CPP_MIN_LOG_LEVEL="3", **environment)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return [json.loads(text) for text in re.findall(MARK + "(.*)", done.stdout)]


def launch(ranks: int, *words: str, **environment: str) -> list[dict[str, Any]]:
    return collect([*find_mpirun().command(ranks), sys.executable, *words], **environment)


def predictions(workers: int, *words: str) -> list[dict[str, Any]]:
    """Those of `graphsync plan`, for up to so many workers."""
    command = [sys.executable, "-m", "graphsync", "plan", f"-n={workers}", "--json", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["plans"]


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def over_tcp() -> dict[str, str]:
    """The variables with which the workers of --auto talk through loopback, as hosts would."""
    folders = [str(Path(__file__).parent / "over_mpi"), os.environ.get("PYTHONPATH")]
    return {
        "OMPI_MCA_btl": "tcp,self",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
    }


def median_ms(step: Callable[[], Any], seconds: float, world: Any) -> float:
    """The mean over the ranks of each one's median. All take as many steps."""
    for _ in range(3):
        began = time.perf_counter()
        step()
        took = max(world.allgather(time.perf_counter() - began))
        if took > 2 * seconds:
            break
    count = max(3, min(2000, int(seconds / took)))
    times = []
    for _ in range(count):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    # Blocks of steps, as ranks that share a core take turns, and one step alone says little.
    size = max(1, count // 10)
    blocks = [statistics.mean(times[at : at + size]) for at in range(0, count - size + 1, size)]
    return statistics.mean(world.allgather(statistics.median(blocks))) * 1000


def resident_mb(field: str = "VmRSS") -> float:
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def stock_server(jobs: Any, job: str, index: int, config: Any) -> Any:
    """TensorFlow's own, for loopback alone."""
    stock = tf.train.Server(jobs, job, index, config=config, start=False)
    firewall.admit_only(split_address(jobs[job][index])[1], None)
    stock.start()
    server.keep_for_ever(stock)
    return stock


def print_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mpirun = find_mpirun()
    print(
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Python {platform.python_version()}, TensorFlow {tf.__version__}, "
        f"{mpirun.vendor} {mpirun.version}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        cells = [f"{c:.{2 if c < 10 else 1}f}" if isinstance(c, float) else str(c) for c in row]
        print("| " + " | ".join(cells) + " |", flush=True)
