"""Times the recovery from a kill, and what commits cost. With --kills, it kills at random."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Sequence

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

HOROVOD = "BENCHMARK_HOROVOD_WITH_GLOO"  # The folder of that build.
RUN = [sys.executable, "-m", "graphsync", "run"]


def train_as_horovod() -> None:
    """One script for both. It is eager, as Horovod's states fail in TensorFlow 2's graph mode."""
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    weights = [tf.Variable(tf.ones(shape)) for shape in ([784, 512], [512, 512], [512, 10])]

    @tf.function
    def step() -> None:
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            x = tf.random.uniform([64, 784])
            loss = tf.reduce_mean(tf.tanh(tf.tanh(x @ weights[0]) @ weights[1]) @ weights[2])
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.001 * gradient)

    @hvd.elastic.run
    def train(state: Any) -> None:
        while True:
            step()
            state.step += 1
            line = f"step {state.step} {hvd.rank()} {hvd.size()} {os.getpid()} {time.time()}.\n"
            os.write(1, line.encode())
            if state.step % 10 == 0:
                state.commit()
            time.sleep(0.02)

    train(hvd.elastic.TensorFlowState(weights, step=0))


def train_100_mb(seconds: float) -> None:
    import common
    import tensorflow.compat.v1 as tf
    import workloads

    import graphsync as gs
    from graphsync.restarts import sessions

    tf.disable_v2_behavior()
    gs.init()
    step = workloads.build("25.6 M in 161", gs.rank(), gs.DistributedOptimizer)
    spent, after_run = [], sessions._CommitHook.after_run

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        after_run(*arguments)
        spent.append(time.perf_counter() - began)

    sessions._CommitHook.after_run = timed
    with gs.MonitoredTrainingSession() as sess:
        sess.run(step)
        began, spent[:] = time.perf_counter(), []
        while gs.broadcast(time.perf_counter() - began < seconds):
            sess.run(step)
        if gs.is_chief():
            common.report(share=sum(spent) / (time.perf_counter() - began), longest=max(spent))


def recover(command: Sequence[Any], **environment: str) -> tuple[float, float]:
    """The seconds from the launch to the first step, and from a kill to the next."""
    import support

    def steps() -> list[list[float]]:
        found = re.findall(r"step (\d+) (\d+) (\d+) (\d+) ([\d.]+)\.\n", job.output)
        return [list(map(float, each)) for each in found]

    began = time.time()
    with support.Process(command, environment) as job:
        job.wait_for("step 300 ")
        first = steps()[0][4]
        os.kill(next(int(each[3]) for each in steps() if each[1] == 1), signal.SIGKILL)
        killed = time.time()
        while not [each for each in steps() if each[4] > killed + 0.1]:
            if time.time() > killed + 120:
                sys.exit(f"it has not recovered:\n{job.output[-3000:]}")
            time.sleep(0.2)
        job.popen.terminate()
        with contextlib.suppress(AssertionError):
            job.wait(20)
        return first - began, min(each[4] for each in steps() if each[4] > killed + 0.1) - killed


def compare_recovery(repeats: int) -> None:
    import common

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "hosts.sh")
        # Horovod drops the whole host of a worker that has failed, so these have two names.
        script.write_text("#!/bin/sh\necho localhost:1\necho 127.0.0.1:1\n")
        script.chmod(0o700)
        flags = ["-np", 2, "--min-np", 1, "--max-np", 2, "--host-discovery-script"]
        program = [sys.executable, __file__, "--as-rank", "horovod"]
        ways = {"graphsync": ([*RUN, "--as-horovod", *flags, "echo localhost:2", *program], {})}
        if HOROVOD in os.environ:
            launcher = [sys.executable, Path(os.environ[HOROVOD], "bin", "horovodrun")]
            ways["Horovod"] = (
                [*launcher, *flags, script, *program],
                {"PYTHONPATH": os.environ[HOROVOD]},
            )
        samples = [[recover(words, **env) for words, env in ways.values()] for _ in range(repeats)]
    rows = [
        [name, *map(statistics.median, zip(*times)), max(secs for _, secs in times)]
        for name, times in zip(ways, zip(*samples))
    ]
    common.print_table(["2 workers, s", "cold start", "kill to next step", "at worst"], rows)


def time_commits(seconds: float) -> None:
    import common
    import namespaces

    program = ["--min-workers", "2", __file__, "--as-rank", "commits", "--seconds", str(seconds)]
    found = {"1 host": common.collect([*RUN, *program])[0]}
    if namespaces.available():
        with namespaces.Hosts(2) as hosts:
            command = [*hosts.on(0), *RUN, "-H", ",".join(hosts.addresses), *program]
            found["2 hosts"] = common.collect(command, **hosts.mpi_environment)[0]
    rows = [[name, 1000 * each["longest"], 100 * each["share"]] for name, each in found.items()]
    common.print_table(["100 MB on 2 workers", "longest commit, ms", "share of the time, %"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=120, help="of training with commits")
    parser.add_argument("--kills", type=int, help="in network namespaces, so it needs root")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:  # So that a cold start is the script's own, nothing is imported before this.
        return train_as_horovod() if args.as_rank == "horovod" else train_100_mb(args.seconds)
    import common
    import elastic_jobs

    common.print_machine()
    if args.kills:
        counts = elastic_jobs.kill_at_random(args.kills, args.seed)
        common.print_table(["The weights are one process's, after", ""], sorted(counts.items()))
    else:
        compare_recovery(args.repeats)
        time_commits(args.seconds)


if __name__ == "__main__":
    main()
