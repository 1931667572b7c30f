"""Compares graphsync with stock TensorFlow on two workers and a parameter server.

Every launch is a new cluster, forked from this process so that importing takes no part in it.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import time
from typing import Any, Callable

import common
import tensorflow.compat.v1 as tf
import workloads

import graphsync as gs
from graphsync.cluster.addresses import reserve_port

STEPS = 150
TASKS = [("worker", 0), ("worker", 1), ("ps", 0)]


def train(cluster: Any, job: str, index: int, ours: bool, sync: bool | None, late: float) -> Any:
    """Returns when the first step ended, and the milliseconds for each later one.

    With `sync` None only the chief takes those, and waits for nobody: no step can be faster.
    """
    hooks = []
    if ours:
        gs.init(cluster=cluster, job_name=job, task_index=index)
        setter = gs.replica_device_setter()
    else:
        stock = common.stock_server(cluster, job, index, tf.ConfigProto())
        if job == "ps":
            stock.join()
        setter = tf.train.replica_device_setter(
            cluster=cluster, worker_device=f"/job:worker/task:{index}"
        )

    def wrap(optimizer: Any) -> Any:
        if sync and not ours:
            optimizer = tf.train.SyncReplicasOptimizer(optimizer, 2, 2)
            hooks.append(optimizer.make_session_run_hook(index == 0))
        elif sync:
            optimizer = gs.DistributedOptimizer(optimizer)
        minimize = optimizer.minimize
        optimizer.minimize = lambda loss: minimize(loss, tf.train.get_or_create_global_step())
        return optimizer

    with tf.device(setter):
        step = workloads.mnist(index, wrap)
    time.sleep(late * (index == 0))
    if ours:
        sess = gs.MonitoredTrainingSession()
    else:
        time.sleep(0 if late else 2 * index)  # Spares the timed launches the 30 s.
        config = tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"])
        sess = tf.train.MonitoredTrainingSession(
            stock.target, index == 0, hooks=hooks, config=config
        )
    sess.run(step)
    first = time.time()
    if late:
        return first, 0.0
    MEET.wait(60)
    began = time.perf_counter()
    for _ in range(0 if sync is None and index else STEPS):
        sess.run(step)
    return first, (time.perf_counter() - began) / STEPS * 1000


def publish(cluster: Any, job: str, index: int, count: int) -> Any:
    """Returns the state server's and this task's growth, and the bytes that an empty pull moves."""
    gs.init(cluster=cluster, job_name=job, task_index=index, block_ps=False)
    channel = gs.WeightChannel("weights", [tf.Variable(tf.zeros([100000]))])
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        marks = []
        for goal in (count // 10, count // 10 + count):
            version = 0
            while version < goal:
                if gs.is_chief():
                    version = channel.publish(sess)
                else:
                    time.sleep(0.02)
                    version = channel.pull(sess)
            marks.append(common.resident_mb())
        MEET_ALL.wait(60)
        before = loopback_bytes()
        for _ in range(100 * (index == 1)):
            channel.pull(sess)
        return marks[1] - marks[0], (loopback_bytes() - before) / 100


def loopback_bytes() -> int:
    with open("/sys/class/net/lo/statistics/tx_bytes") as counter:
        return int(counter.read())


FORK = multiprocessing.get_context("fork")
MEET, MEET_ALL = FORK.Barrier(2), FORK.Barrier(3)


def launch(task: Callable[..., Any], *arguments: Any, ends: bool = True) -> tuple[list[Any], float]:
    """The tasks' results, and how long the ps outlived the workers."""
    results = FORK.Queue()

    def run(job: str, index: int) -> None:
        results.put((TASKS.index((job, index)), task(cluster, job, index, *arguments)))
        if not ends:
            time.sleep(600)  # A stock worker that left could stall the other.

    with contextlib.ExitStack() as held:
        ports = [f"127.0.0.1:{held.enter_context(reserve_port()).getsockname()[1]}" for _ in TASKS]
        cluster = {"worker": ports[:2], "ps": ports[2:]}
        processes = [FORK.Process(target=run, args=pair) for pair in TASKS]
        for process in processes:
            process.start()
            held.callback(process.kill)
        answers = sorted(results.get(timeout=600) for _ in range(3 if task is publish else 2))
        for process in processes[:2] * ends:
            process.join(60)
        workers_ended = time.time()
        processes[2].join(60 * ends)
        return [answer for _, answer in answers], time.time() - workers_ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--publishes", type=int, default=10000)
    args = parser.parse_args()
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    common.print_machine()

    def gap(answers: list[Any]) -> float:
        return abs(answers[1][0] - answers[0][0])

    launches = [launch(train, True, False, 2) for _ in range(args.launches)]
    stock_gap = gap(launch(train, False, False, 2, ends=False)[0])
    rows = [
        [
            "first step after a chief 2 s late, worst, s",
            max(gap(a) for a, _ in launches),
            stock_gap,
        ],
        ["ps gone after the last worker, worst, s", max(s for _, s in launches), "never"],
    ]
    for sync, name in [(True, "synchronous"), (False, "asynchronous"), (None, "one worker's")]:
        times = [
            [
                max(ms for _, ms in launch(train, ours, sync, 0, ends=ours)[0])
                for ours in (True, False)
            ]
            for _ in range(args.repeats)
        ]
        rows.append([f"{name} step, ms", *map(statistics.median, zip(*times))])
    common.print_table(["2 workers, 1 ps", "graphsync", "stock"], rows)
    answers, _ = launch(publish, args.publishes)
    growth = ", ".join(f"{job} {i} {answer[0]:.1f} MB" for (job, i), answer in zip(TASKS, answers))
    print(f"\nGrowth over {args.publishes:,} publishes of 400 kB: {growth}.")
    print(f"A pull that finds nothing new moves {answers[1][1]:.0f} bytes.")


if __name__ == "__main__":
    main()
