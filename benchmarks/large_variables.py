"""Measures --auto on models that do not fit on one worker: memory, time and bytes."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import common
import large_steps
import numpy as np
import ps
import psutil
import tensorflow.compat.v1 as tf
import workloads

_SPLITS_ALL = "BENCHMARK_SPLITS_ALL"  # Every variable is then in shares, whether it must be or not.


def perceptron(rows: int) -> tuple[tf.Operation, Any]:
    """With Adam, its variables, slots and gradients take 3,072 MB."""
    x = hidden = tf.placeholder(tf.float32, [None, 2048])
    for layer in range(48):
        hidden += tf.tanh(hidden @ tf.get_variable(f"w{layer}", [2048, 2048])) / 8
    train_op = tf.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(hidden)))
    return train_op, {x: np.ones([rows, 2048], np.float32)}


def transformer(rows: int) -> tuple[tf.Operation, Any]:
    """44 M weights, with Adam."""
    loss, feeds = large_steps.transformer(rows, lambda block: block, length=64, layers=6, width=768)
    return tf.train.AdamOptimizer().minimize(loss), feeds


def recommender(megabytes: int) -> tuple[tf.Operation, Any]:
    """That of the benchmark for a ps. Its batch is that of both workers there, and is fed."""
    ids, count = tf.placeholder(tf.int64, [None, 4, 20]), workloads.table_rows(megabytes)
    ranks = np.exp(np.random.RandomState(0).uniform(0, np.log(count), [512, 4, 20]))
    labels = tf.cast(ids[:, 0, 0] % 2, tf.int32)
    train_op = workloads.recommend(tf.unstack(ids, axis=1), labels, count, lambda each: each)
    return train_op, {ids: ranks.astype(np.int64) - 1}


MODELS = {model.__name__: model for model in (perceptron, transformer, recommender)}


def _workers() -> list[psutil.Process]:
    """All of the job's, or this process if it is the plain script."""
    own = psutil.Process()
    if "graphsync.auto" not in own.cmdline():
        return [own]
    return [
        each for each in own.parent().parent().children(True) if "graphsync.auto" in each.cmdline()
    ]


def _megabytes(process: psutil.Process, field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(field + ":")[2].split()[0]) / 1024


def train(name: str, size: int, steps: int, saves: bool) -> None:
    """The script."""
    if os.environ.get(_SPLITS_ALL):
        sys.modules["graphsync.auto.large_variables"].to_split = lambda held, *_: held
    train_op, feeds = MODELS[name](size)
    saver, times, sent = tf.train.Saver(), [], []
    with tf.Session() as sess, tempfile.TemporaryDirectory() as folder:
        sess.run(tf.no_op())
        workers = _workers()
        base = _megabytes(psutil.Process(), "VmRSS")
        if steps:
            sess.run(tf.global_variables_initializer())
        for _ in range(steps):
            before, began = common.loopback_bytes(), time.perf_counter()
            sess.run(train_op, feeds)
            times.append(time.perf_counter() - began)
            sent.append(common.loopback_bytes() - before)
        if saves:
            saver.restore(sess, saver.save(sess, os.path.join(folder, "model")))
        peak = max(_megabytes(each, "VmHWM") for each in workers)
    secs, nbytes = (statistics.median(each[1:] or [0]) for each in (times, sent))
    common.report(base=base, peak=peak, secs=secs, sent=nbytes)


def launch(
    flags: list[str] | None, name: str, size: int, steps: int, saves: bool = False, **env: str
) -> Any:
    """With no `flags`, the plain script."""
    command = (
        [sys.executable]
        if flags is None
        else [sys.executable, "-m", "graphsync", "run", "--auto", *flags]
    )
    words = [__file__, "--train", name, str(size), str(steps), *(["--saves"] if saves else [])]
    (found,) = common.collect(command + words, **env)
    return found


@functools.lru_cache(maxsize=None)
def base_of(name: str, size: int) -> float:
    return launch(["-n=1"], name, size, 0)["base"]


def within(workers: int, name: str, size: int, megabytes: float) -> list[str]:
    """The flags that leave each worker so much, above the built graph."""
    return [f"-n={workers}", f"--memory={base_of(name, size) + megabytes:.0f}M"]


def memory(args: Any) -> None:
    whole, rows = 3072, []
    for workers in args.workers:
        share = 1 / workers + args.margin
        found = launch(within(workers, "perceptron", 16, share * whole), "perceptron", 16, 2, True)
        rows.append([workers, 1 / workers + 0.1, (found["peak"] - found["base"]) / whole])
    common.print_table(["Workers", "Target", "Peak, as a share of one process's 3,072 MB"], rows)


def weights(args: Any) -> None:
    """The bytes are counted in a launch of their own, over TCP."""
    ways = {
        "whole": (["-n=2", "--always-split"], {}),
        "split": (within(2, "transformer", 16, 1200), {_SPLITS_ALL: "1"}),
    }
    rows = []
    for way, (flags, env) in ways.items():
        timed = launch(flags, "transformer", 16, 8, **env)
        counted = launch(flags, "transformer", 16, 4, **env, **common.over_tcp())
        rows.append([way, timed["secs"], counted["sent"] / 2e6])
    rows.append(["split / whole", rows[1][1] / rows[0][1], rows[1][2] / rows[0][2]])
    common.print_table(["A transformer's weights", "s a step", "MB to a worker"], rows)


def tables(args: Any) -> None:
    """Adagrad's slots are as large again as the tables."""
    rows = []
    for megabytes in (400, 4000):
        flags = within(2, "recommender", megabytes, 1.25 * megabytes + 200)
        found = [
            launch(each, "recommender", megabytes, 60)["secs"] * 1000 for each in (flags, None)
        ]
        model = functools.partial(workloads.recommender, megabytes=megabytes)
        rows.append([megabytes, *found, ps.step_of(ps.Setup(model, is_ours=False))[0]])
    common.print_table(["MB of tables, ms a step", "--auto", "plain script", "stock ps"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (memory, weights, tables)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--margin", type=float, default=0.2, help="the limit, less 1/N")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--saves", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    if args.train:
        return train(args.train[0], *map(int, args.train[1:]), args.saves)
    common.print_machine()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
