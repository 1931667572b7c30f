"""Compares graphsync with stock TensorFlow on two workers and a parameter server.

Every launch is a new cluster, forked from this process so that importing takes no part in it.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import sys
import time
from typing import Any, Callable, NamedTuple

import common
import tensorflow.compat.v1 as tf
import workloads

import graphsync as gs
from graphsync.cluster.addresses import reserve_port
from graphsync.cluster.mpirun import find_mpirun

STEPS = 100


class Setup(NamedTuple):
    model: Callable[..., Any] = workloads.mnist
    is_ours: bool = True
    is_sync: bool = True
    late_secs: float = 0  # Of the chief's start.


def train(cluster: Any, job: str, index: int, setup: Setup) -> Any:
    """Returns when the first step ended, and each later one's milliseconds and bytes."""
    hooks, workers = [], len(cluster["worker"])
    if setup.is_ours:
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
        if setup.is_sync and not setup.is_ours:
            optimizer = tf.train.SyncReplicasOptimizer(optimizer, workers, workers)
            hooks.append(optimizer.make_session_run_hook(index == 0))
        elif setup.is_sync:
            optimizer = gs.DistributedOptimizer(optimizer)
        minimize = optimizer.minimize
        optimizer.minimize = lambda loss: minimize(loss, tf.train.get_or_create_global_step())
        return optimizer

    with tf.device(setter):
        step = setup.model(index, wrap)
    time.sleep(setup.late_secs * (index == 0))
    if setup.is_ours:
        sess = gs.MonitoredTrainingSession()
    else:
        time.sleep(0 if setup.late_secs else 4 * index)  # Spares the timed launches the 30 s.
        config = tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"])
        sess = tf.train.MonitoredTrainingSession(
            stock.target, index == 0, hooks=hooks, config=config
        )
    sess.run(step)
    first = time.time()
    if setup.late_secs:
        return first, 0.0, 0.0
    if not setup.is_ours:  # Its chief may take steps alone until the other has come.
        MEET.wait(60)
    began, before = time.perf_counter(), common.loopback_bytes()
    for _ in range(STEPS):
        sess.run(step)
    return (
        first,
        (time.perf_counter() - began) / STEPS * 1000,
        (common.loopback_bytes() - before) / STEPS,
    )


def recommender_under_horovod() -> None:
    """Each worker has all the tables."""
    import horovod.tensorflow as hvd

    hvd.init()
    step = workloads.recommender(hvd.rank(), hvd.DistributedOptimizer)
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        sess.run(step)
        began = time.perf_counter()
        for _ in range(STEPS):
            sess.run(step)
    if hvd.rank() == 0:
        common.report(ms=(time.perf_counter() - began) / STEPS * 1000)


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
        before = common.loopback_bytes()
        for _ in range(100 * (index == 1)):
            channel.pull(sess)
        return marks[1] - marks[0], (common.loopback_bytes() - before) / 100


FORK = multiprocessing.get_context("fork")
MEET, MEET_ALL = FORK.Barrier(2), FORK.Barrier(3)


def launch(
    task: Callable[..., Any], *arguments: Any, ends: bool = True, workers: int = 2
) -> tuple[list[Any], float]:
    """The tasks' results, and how long the ps outlived the workers."""
    results, tasks = FORK.Queue(), [*(("worker", n) for n in range(workers)), ("ps", 0)]

    def run(job: str, index: int) -> None:
        results.put((tasks.index((job, index)), task(cluster, job, index, *arguments)))
        if not ends:
            time.sleep(600)  # A stock worker that left could stall the other.

    with contextlib.ExitStack() as held:
        ports = [f"127.0.0.1:{held.enter_context(reserve_port()).getsockname()[1]}" for _ in tasks]
        cluster = {"worker": ports[:-1], "ps": ports[-1:]}
        processes = [FORK.Process(target=run, args=pair) for pair in tasks]
        for process in processes:
            process.start()
            held.callback(process.kill)
        count = len(tasks) if task is publish else workers
        answers = sorted(results.get(timeout=600) for _ in range(count))
        if ends:
            for process in processes[:-1]:
                process.join(60)
        workers_ended = time.time()
        processes[-1].join(60 if ends else 0)
        return [answer for _, answer in answers], time.time() - workers_ended


def step_of(setup: Setup, workers: int = 2) -> tuple[float, float]:
    """Milliseconds, and megabytes on loopback."""
    answers, _ = launch(train, setup, ends=setup.is_ours, workers=workers)
    return max(ms for _, ms, _ in answers), max(nbytes for _, _, nbytes in answers) / 1e6


def starting(args: Any) -> None:
    def gap(answers: list[Any]) -> float:
        return abs(answers[1][0] - answers[0][0])

    late = Setup(is_sync=False, late_secs=2)
    launches = [launch(train, late) for _ in range(args.launches)]
    stock_gap = gap(launch(train, late._replace(is_ours=False), ends=False)[0])
    worst_gap = max(gap(answers) for answers, _ in launches)
    rows = [
        ["first step after a chief 2 s late, worst, s", worst_gap, stock_gap],
        ["ps gone after the last worker, worst, s", max(s for _, s in launches), "never"],
    ]
    common.print_table(["2 workers, 1 ps", "graphsync", "stock"], rows)


def steps(args: Any) -> None:
    setups = {
        "dense": Setup(),
        "dense, asynchronous": Setup(is_sync=False),
        "recommender": Setup(workloads.recommender),
    }
    horovod = [*find_mpirun().command(2), sys.executable, __file__, "--horovod"]
    rows = []
    for name, setup in setups.items():
        turns = []
        for _ in range(args.repeats):
            turns.append([step_of(setup._replace(is_ours=each))[0] for each in (True, False)])
            if setup.model is workloads.recommender:
                turns[-1].append(common.collect(horovod)[0]["ms"])
        ours, stock, *others = map(statistics.median, zip(*turns))
        rows.append([name, ours, stock, stock / ours, *(others or [""])])
    headings = ["2 workers, 1 ps, ms a step", "graphsync", "stock", "stock / graphsync", "Horovod"]
    common.print_table(headings, rows)


def growth(_: Any) -> None:
    rows = [[f"dense, {n} workers", *step_of(Setup(), n)] for n in (2, 3, 4)]
    for megabytes in (100, 1000):
        model = functools.partial(workloads.recommender, megabytes=megabytes)
        rows.append([f"recommender, {megabytes} MB of tables", *step_of(Setup(model))])
    common.print_table(["A synchronous step", "ms", "MB on loopback"], rows)


def channel(args: Any) -> None:
    answers, _ = launch(publish, args.publishes)
    grown = ", ".join(f"{answer[0]:.1f}" for answer in answers)
    print(f"\nOver {args.publishes:,} publishes of 400 kB, the tasks grow by {grown} MB.")
    print(f"A pull that finds nothing new moves {answers[1][1]:.0f} bytes.")


def main() -> None:
    parts = {part.__name__: part for part in (starting, steps, growth, channel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--launches", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--publishes", type=int, default=10000)
    parser.add_argument("--horovod", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    if args.horovod:
        return recommender_under_horovod()
    common.print_machine()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
