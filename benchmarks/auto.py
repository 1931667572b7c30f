"""Compares --auto with the plain script and with a port by hand, and counts and times its plans."""

from __future__ import annotations

import argparse
import collections
import functools
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import common
import numpy as np
import psutil
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import architectures
from partition import splitting

import graphsync as gs
from graphsync import compat
from graphsync.auto import loading, policy
from graphsync.partition import plan as plans
from graphsync.partition.inference.assumptions import History
from graphsync.partition.lowering.lowered import graph_def_of
from graphsync.partition.step import step as steps

_TRANSFORMER = functools.partial(architectures.transformer, 256, 2, 4)
# Each one's builder, rows and length.
MODELS = {
    "convnet": (functools.partial(architectures.convnet, 32, 48, 4, seed=None), 24, 0),
    "LSTM": (functools.partial(architectures.dynamic_lstm, 256), 128, 24),
    "transformer": (functools.partial(_TRANSFORMER, seed=None), 32, 48),
    "transformer, seeded": (_TRANSFORMER, 32, 48),
    "small convnet": (functools.partial(architectures.convnet, 12, 16, 2, seed=None), 32, 0),
    "tiny": (architectures.word_vectors, 8, 0),
}
LARGE = list(MODELS)[:4]
ONE_CORE_EACH = ["--mpi-arg=--bind-to", "--mpi-arg=core"]


def build(name: str, wrap: Any = lambda optimizer: optimizer, parts: int = 1) -> tuple[Any, ...]:
    model, rows, length = MODELS[name]
    loss, feeds = model()
    step = wrap(tf.train.AdamOptimizer()).minimize(loss)
    step = tf.group(step, *tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    return loss, step, feeds(np.random.RandomState(0), rows // parts, length)


def train(names: list[str], way: str, seconds: float) -> None:
    """The script. Its first steps are left out, as --auto tries both ways in them."""
    is_joined, warm_secs = way in ("by hand", "unconnected"), 3 * seconds * (way == "--auto")
    wrap = gs.DistributedOptimizer if way == "by hand" else lambda optimizer: optimizer
    if is_joined:
        gs.init()
    policy._SHORTEST_JOB_SECS = 3600  # It is the steady speed of a long job that is timed here.
    policy.Policy._is_worth_a_plan = lambda _: True
    for name in names:
        with tf.Graph().as_default():
            loss, step, feeds = build(name, wrap, 1 + is_joined)
            with gs.Session() if is_joined else tf.Session() as sess:
                sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
                sess.run([loss, step], feeds)
                times: list[float] = []
                if is_joined:
                    gs.barrier()
                total = 0.0
                while total < warm_secs + seconds:
                    began = time.perf_counter()
                    sess.run([loss, step], feeds)
                    times.append(time.perf_counter() - began)
                    if way == "by hand":  # All stop on the same step.
                        times[-1] = gs.broadcast(times[-1])
                    total += times[-1]
        late = [secs for secs, end in zip(times, np.cumsum(times)) if end > warm_secs]
        common.report(name=name, ms=statistics.median(late) * 1000)


def timed(commands: dict[str, list[str]], names: list[str], args: Any) -> dict[Any, float]:
    found = collections.defaultdict(list)
    for _ in range(args.repeats):
        for way, command in commands.items():
            words = [__file__, "--seconds", str(args.seconds), f"--way={way}", "--train", *names]
            for result in common.collect(command + words):
                found[result["name"], way].append(result["ms"])
    return {key: statistics.median(times) for key, times in found.items()}


def speed(args: Any) -> None:
    run = [sys.executable, "-m", "graphsync", "run", "-n", "2", *ONE_CORE_EACH]
    core = str(psutil.Process().cpu_affinity()[0])
    commands = {
        "script": ["taskset", "-c", core, sys.executable],
        "--auto": [*run, "--auto"],
        "by hand": run,
        "unconnected": run,
    }
    ms = timed(commands, LARGE, args)
    rows = [[n, *(ms[n, way] for way in commands)] for n in LARGE]
    rows = [[*row, row[1] / row[2], row[4] / row[2]] for row in rows]
    headings = ["One core each, ms a step", *commands, "gain", "share of unconnected's gain"]
    common.print_table(headings, rows)


def train_steps(name: str, count: int) -> None:
    """The script for `never_slower`. All but the imports and the building of its graph is timed."""
    loss, step, feeds = build(name)
    began = time.perf_counter()
    with tf.Session() as sess:
        sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        for _ in range(count):
            sess.run([loss, step], feeds)
    common.report(secs=time.perf_counter() - began)


def never_slower(args: Any) -> None:
    commands = {
        "script": [sys.executable],
        "--auto": [sys.executable, "-m", "graphsync", "run", "-n", "2", "--auto"],
    }
    names, rows = ["tiny", "small convnet", "LSTM"], []
    ms = timed({"script": commands["script"]}, names, argparse.Namespace(repeats=1, seconds=2))
    for name in names:
        count, secs = int(60_000 / ms[name, "script"]), collections.defaultdict(list)
        for _ in range(args.repeats):
            for way, command in commands.items():
                (result,) = common.collect(
                    [*command, __file__, f"--steps={count}", "--train", name]
                )
                secs[way].append(result["secs"])
        script, auto = (statistics.median(secs[way]) for way in commands)
        rows.append([name, f"{count:,}", script, auto, auto / script])
    common.print_table(["All cores, s a run", "steps", *commands, "time against the script"], rows)


def idle(_: Any) -> None:
    command = [sys.executable, "-m", "graphsync", "run", "-n", "2", "--auto", __file__, "--sleep"]
    (result,) = common.collect(command)
    print(f"\nAn idle executor takes {result['share']:.2%} of a core.")


def sleep() -> None:
    launcher = psutil.Process().parent().parent()
    (other,) = [
        p
        for p in launcher.children(True)
        if "graphsync.auto" in p.cmdline() and p != psutil.Process()
    ]
    time.sleep(3)
    before = sum(other.cpu_times()[:2])
    time.sleep(20)
    common.report(share=(sum(other.cpu_times()[:2]) - before) / 20)


def operations(metadata: Any, nodes: dict[str, Any]) -> int:
    """From the shapes in TensorFlow's own trace: two for a product's term, else one for a float."""
    runs = [run for device in metadata.step_stats.dev_stats for run in device.node_stats]
    outputs = {
        (run.node_name, output.slot): output.tensor_description
        for run in runs
        for output in run.output
    }

    def shape(tensor: str) -> list[int]:
        name, _, port = tensor.partition(":")
        return [dim.size for dim in outputs[name, int(port or 0)].shape.dim]

    total = 0
    for run in runs:
        node = nodes.get(run.node_name)
        floats = [o.tensor_description for o in run.output if o.tensor_description.dtype == 1]
        if node is None or not floats or node.op.startswith(_MOVE_NOTHING):
            continue
        count = int(np.prod([dim.size for dim in floats[0].shape.dim]))
        if "MatMul" in node.op:
            is_turned = any(n in node.attr and node.attr[n].b for n in ("transpose_a", "adj_x"))
            count *= 2 * shape(node.input[0])[-1 - is_turned]
        elif node.op == "Einsum":
            terms, result = node.attr["equation"].s.decode().split("->")
            sizes = {
                k: v for t, i in zip(terms.split(","), node.input) for k, v in zip(t, shape(i))
            }
            count *= 2 * int(
                np.prod([size for label, size in sizes.items() if label not in result])
            )
        elif node.op.startswith("Conv2D"):
            kernel = shape(node.name if "Filter" in node.op else node.input[1])
            result = shape(node.input[2] if "Backprop" in node.op else node.name)
            count = 2 * int(np.prod(result) * np.prod(kernel[:-1]))
        total += count
    return total


_MOVE_NOTHING = (
    "Identity",
    "Reshape",
    "Enter",
    "Exit",
    "Switch",
    "Merge",
    "Next",
    "Stack",
    "Const",
    "TensorArray",
    "Queue",
    "ExpandDims",
)


def busiest(name: str, size: int) -> int:
    """All workers' nodes lie in one Session, with a prefix for each executor."""
    with tf.Graph().as_default(), splitting.Job(size) as job:
        loss, step, feeds = build(name)
        job.run_alone([], None, splitting.initializers())
        metadata, nodes = tf.RunMetadata(), {}

        def extend(sess: Any, graph_def: Any, extend: Any = compat.extend_session) -> None:
            nodes.update((node.name, node) for node in graph_def.node)
            extend(sess, graph_def)

        def traced(sess: Any, feed: Any, fetch: Any, target: Any = (), **_: Any) -> Any:
            options = config_pb2.CallableOptions(
                feed=[name if ":" in name else f"{name}:0" for name in feed],
                fetch=[name if ":" in name else f"{name}:0" for name in fetch],
                target=[name.partition(":")[0] for name in target],
                run_options={"trace_level": tf.RunOptions.SOFTWARE_TRACE},
            )
            call = sess._make_callable_from_options(options)
            return lambda *values: call(*values, run_metadata=metadata)

        with mock.patch.object(loading, "make_callable", traced):
            with mock.patch.object(compat, "extend_session", extend):
                job.run([loss], feeds, [step])
        owners = collections.defaultdict(dict)
        for key, node in nodes.items():
            if "/collectives/" not in key:
                owners[key.partition("/")[0] if key.startswith("worker_") else ""][key] = node
        return max(operations(metadata, own) for own in owners.values())


def counts(_: Any) -> None:
    rows = []
    for name in LARGE[:3]:
        whole = busiest(name, 1)
        rows.append([name, whole / 1e9, *(f"{busiest(name, n) / whole:.3f}" for n in (2, 4, 8))])
    common.print_table(["The busiest worker's share", "GFLOP", "N = 2", "N = 4", "N = 8"], rows)


def planning(_: Any) -> None:
    rows = []
    for length in (58, 580):
        with tf.Graph().as_default() as graph:
            began = time.perf_counter()
            loss, make_feeds = architectures.unrolled_lstm(length=length)
            step = tf.train.AdamOptimizer().minimize(loss)
            built = time.perf_counter()
            feeds = make_feeds(np.random)
            inputs = {tensor.name: value.astype(np.int32) for tensor, value in feeds.items()}
            with plans.without_garbage_collection():
                read = steps.read(steps.Request(graph, [loss], [step], list(feeds), {}))
            lowered = plans.make(read, inputs, History()).lower()
            graph_def_of([lowered], is_chief=True), graph_def_of([lowered], is_chief=False)
            rows.append([f"{graph.version:,}", built - began, time.perf_counter() - built])
    common.print_table(["Ops", "building the graph, s", "planning, s"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (speed, never_slower, idle, counts, planning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--sleep", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    if args.steps:
        return train_steps(*args.train, args.steps)
    if args.train:
        return train(args.train, args.way, args.seconds)
    if args.sleep:
        return sleep()
    common.print_machine()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
