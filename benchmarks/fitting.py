"""Compares --auto --memory with the plain script, with accumulation by hand and with
tf.recompute_grad: the memory of a step, its time, and the error in the weights' change."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

import common
import large_steps
import numpy as np
import tensorflow.compat.v1 as tf

AUTO = [sys.executable, "-m", "graphsync", "run", "-n", "1", "--auto"]
PLAIN, BY_HAND, RECOMPUTED = "plain", "accumulated by hand", "tf.recompute_grad"
_CHANGE = "change.npy"
_PIECES = 12  # For the accumulation.


def _accumulating(loss: tf.Tensor, feeds: Any, optimizer: Any) -> Callable[[Any], None]:
    """As people write it: the mean of the gradients of the pieces."""
    weights = tf.trainable_variables()
    totals = [tf.Variable(tf.zeros(each.shape), trainable=False) for each in weights]
    gradients = map(tf.convert_to_tensor, tf.gradients(loss / _PIECES, weights))
    add = tf.group([total.assign_add(each) for total, each in zip(totals, gradients)])
    with tf.control_dependencies([optimizer.apply_gradients(zip(totals, weights))]):
        update = tf.group([total.assign(tf.zeros(total.shape)) for total in totals])

    def step(sess: Any) -> None:
        for piece in range(_PIECES):
            sess.run(
                add, {fed: np.array_split(rows, _PIECES)[piece] for fed, rows in feeds.items()}
            )
        sess.run(update)

    return step


def train(name: str, way: str, steps: int, folder: str) -> None:
    """The script. Its first step is not timed."""
    model, rows, _ = large_steps.MODELS[name]
    if way == RECOMPUTED:
        tf.enable_resource_variables()
    loss, feeds = model(rows, tf.recompute_grad if way == RECOMPUTED else lambda block: block)
    optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
    if way == BY_HAND:
        step = _accumulating(loss, feeds, optimizer)
    else:
        ends = [loss, optimizer.minimize(loss)]
        step = lambda sess: sess.run(ends, feeds)  # noqa: E731
    with tf.Session() as sess:
        sess.run(tf.global_variables_initializer())
        weights = tf.trainable_variables()
        before, times = np.concatenate(sess.run(weights), axis=None), []
        base = common.resident_mb()
        for number in range(steps):
            began = time.perf_counter()
            step(sess)
            times.append(time.perf_counter() - began)
            if number == 0:
                np.save(
                    Path(folder, _CHANGE), np.concatenate(sess.run(weights), axis=None) - before
                )
    secs = statistics.median(times[1:] or [0])
    common.report(base=base, peak=common.resident_mb("VmHWM"), secs=secs, first=sum(times[:1]))


class Result(NamedTuple):
    base: float  # Megabytes, with the graph built and the variables initialized.
    peak: float
    secs: float
    first: float  # The seconds of the first step.
    change: np.ndarray | None  # Of the weights, in the first step.

    @property
    def megabytes(self) -> float:
        return self.peak - self.base

    def error(self, plain: Result) -> float:
        return float(np.linalg.norm(self.change - plain.change) / np.linalg.norm(plain.change))


def launch(command: list[str], name: str, way: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        words = [__file__, f"--steps={steps}", "--train", name, way, folder]
        (found,) = common.collect(command + words)
        return Result(**found, change=np.load(Path(folder, _CHANGE)) if steps else None)


@functools.lru_cache(maxsize=None)
def base_of(name: str) -> float:
    return launch(AUTO, name, PLAIN, 0).base


def limit_for(name: str, megabytes: float) -> str:
    """The flag that leaves the step so much memory."""
    return f"--memory={base_of(name) + megabytes:.0f}M"


def within(name: str, megabytes: float, steps: int) -> Result:
    return launch([*AUTO, limit_for(name, megabytes)], name, PLAIN, steps)


def targets(args: Any) -> None:
    rows = []
    for name in args.models:
        _, count, share = large_steps.MODELS[name]
        plain = launch([sys.executable], name, PLAIN, args.steps)
        found = {"--auto": within(name, share * plain.megabytes, args.steps)}
        for way in args.peers:
            if way != BY_HAND or count >= _PIECES:
                found[way] = launch([sys.executable], name, way, args.steps)
        rows.append([name, PLAIN, f"{plain.megabytes:,.0f} MB", f"{plain.secs:.2f} s", "", ""])
        for way, result in found.items():
            ratios = f"1/{plain.megabytes / result.megabytes:.1f}", result.secs / plain.secs
            rows.append(["", way, *ratios, f"{result.error(plain):.0e}", result.first])
    common.print_table(["Model", "Way", "Memory", "Time", "Error", "First step, s"], rows)


def fits(args: Any) -> None:
    """With no limit. The two ways take turns."""
    rows = []
    for name in args.models:
        commands = [[sys.executable], AUTO] * args.repeats
        found = [launch(command, name, PLAIN, args.steps) for command in commands]
        plain, auto = (statistics.median(each.secs for each in found[n::2]) for n in (0, 1))
        rows.append([name, auto / plain])
    common.print_table(["A step that fits", "Time, against the plain run"], rows)


def curves(args: Any) -> None:
    """Writes the points for `plot.py memory`."""
    points = {}
    for name in args.models:
        plain, share = (
            launch([sys.executable], name, PLAIN, args.steps),
            large_steps.MODELS[name][2],
        )
        shares = [share**0.5, share]
        found = [plain, *(within(name, each * plain.megabytes, args.steps) for each in shares)]
        points[name] = [(r.megabytes / plain.megabytes, r.secs / plain.secs) for r in found]
    Path(args.json).write_text(json.dumps(points))


def main() -> None:
    parts = {part.__name__: part for part in (targets, fits, curves)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["targets", "fits"])
    parser.add_argument("--models", nargs="+", default=list(large_steps.MODELS))
    parser.add_argument("--peers", nargs="*", default=[BY_HAND, RECOMPUTED])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", default="curves.json")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    if args.train:
        name, way, folder = args.train
        return train(name, way, args.steps, folder)
    common.print_machine()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
