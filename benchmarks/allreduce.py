"""Times a training step under graphsync and its peers, in many short turns."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import statistics
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import common
import teams
import tensorflow.compat.v1 as tf
import workloads

from graphsync.cluster.mpirun import find_mpirun

CONTENDERS = (
    "no communication;graphsync;graphsync, NumPy;Horovod;Horovod, cycle 0 ms;Horovod, cycle 0.5 ms"
)
GPU_CONTENDERS = "no communication;graphsync;graphsync, host;Horovod"


def add_arguments(parser: argparse.ArgumentParser, contenders: str, sets: list[str]) -> None:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(";")]

    parser.add_argument("--contenders", type=names, default=contenders, help="separated by ;")
    parser.add_argument("--workloads", type=names, default=sets, help="separated by ;")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each turn")


def compare(
    args: argparse.Namespace,
    launcher: Sequence[str],
    ranks: int,
    script: str = __file__,
    **environment: str,
) -> dict[str, dict[str, list[float]]]:
    """Milliseconds a step in each turn, by contender and workload."""
    names = args.contenders
    if importlib.util.find_spec("horovod") is None:
        print("Horovod is not installed, and is left out. benchmarks/run.sh installs it.")
        names = [name for name in names if not name.startswith("Horovod")]
    samples: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    with contextlib.ExitStack() as stack:
        ask = {
            name: stack.enter_context(
                teams.team([*launcher, script, "--as-rank", name], ranks, **environment)
            )
            for name in names
        }
        for workload in args.workloads:
            for name in names:
                ask[name](workload)
            for name in names * args.repeats:
                samples[name].setdefault(workload, []).append(ask[name](args.seconds))
    return samples


def compete(name: str, address: str) -> None:
    """A request is the name of the next workload, or the seconds for which to time it."""
    import contenders

    tf.disable_v2_behavior()
    if common.ON_GPU in os.environ:
        cards = tf.config.experimental.list_physical_devices("GPU")
        tf.config.experimental.set_visible_devices(cards[contenders.WORLD.rank], "GPU")
    with contenders.ALL[name]() as contender, contextlib.ExitStack() as session:
        step: Any = None

        def answer(request: str | float) -> float | None:
            nonlocal step
            with contender.turn():
                if not isinstance(request, str):
                    return common.median_ms(step, request, contenders.WORLD)
                session.close()
                step = session.enter_context(prepared(contender, request, contenders.WORLD))
                return None

        teams.serve(address, answer)


@contextlib.contextmanager
def prepared(contender: Any, workload: str, world: Any) -> Iterator[Callable[[], Any]]:
    """Gives a function that takes a step. Afterwards it checks that the ranks still agree."""
    target, config = contender.target, common.one_thread()
    config.inter_op_parallelism_threads = int(os.environ.get(common.THREADS, 1))
    if common.ON_GPU in os.environ:
        config = tf.ConfigProto(gpu_options={"visible_device_list": str(world.rank)})
    device = f"/job:worker/task:{world.rank}" if target else ""
    config.device_filters.extend([device] if target else [])
    with tf.Graph().as_default(), tf.device(device), tf.container("benchmark"):
        step = workloads.build(workload, world.rank, contender.wrap)
        weights = tf.trainable_variables()[0]
        sess = tf.Session(target, config=config)
        sess.run(tf.global_variables_initializer())
        sess.run(step)
    yield lambda: (sess.run(step), contender.after_step())
    sums = world.allgather(float(sess.run(weights).sum()))
    sess.close()
    if contender.averages and not math.isclose(min(sums), max(sums), rel_tol=1e-6):
        raise AssertionError(f"the ranks have drifted apart on {workload}")
    if target:
        tf.Session.reset(target, ["benchmark"], config)


def summarize(
    title: str, samples: dict[str, dict[str, list[float]]]
) -> dict[str, dict[str, float]]:
    """Prints median milliseconds a step, and returns them by contender and workload."""
    table = {
        name: {w: statistics.median(s) for w, s in row.items()} for name, row in samples.items()
    }
    columns = list(next(iter(table.values())))
    rows = [[name, *row.values()] for name, row in table.items()]
    ours = table.get("graphsync")
    if ours and "Horovod" in table:
        ratios = {w: table["Horovod"][w] / ours[w] for w in columns}
        rows.append(["Horovod / graphsync", *ratios.values()])
    common.print_table([title, *columns], rows)
    sets = [w for w in columns if w in workloads.GRADIENT_SETS]
    for name, row in table.items():
        if sets and name.startswith("graphsync") and "Horovod" in table:
            mean = math.exp(statistics.mean(math.log(table["Horovod"][w] / row[w]) for w in sets))
            print(f"{name}: {mean:.2f} times Horovod's speed, as a geometric mean of the sets")
    spread = max(max(s) / min(s) for row in samples.values() for s in row.values())
    print(f"Turns differ by a factor of up to {spread:.2f}.")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, CONTENDERS, [*workloads.GRADIENT_SETS, "MNIST"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--json", type=Path, help="also write the medians here")
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    if parser.parse_args().gpu:
        cards = len(tf.config.experimental.list_physical_devices("GPU"))
        if cards < 2:
            sys.exit(f"--gpu needs two GPUs that TensorFlow can use, and it finds {cards}.")
        parser.set_defaults(contenders=GPU_CONTENDERS, ranks=[cards])
    args = parser.parse_args()
    if args.as_rank:
        return compete(*args.as_rank)
    common.print_machine()
    tables = {}
    # All contenders share the cards, so none may take the whole of one's memory.
    devices = {common.ON_GPU: "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    if not args.gpu:
        devices = {"CUDA_VISIBLE_DEVICES": ""}
    for ranks in args.ranks:
        samples = compare(args, [*find_mpirun().command(ranks), sys.executable], ranks, **devices)
        tables[ranks] = summarize(f"{ranks} ranks, ms a step", samples)
    if args.json:
        args.json.write_text(json.dumps(tables, indent=1))


if __name__ == "__main__":
    sys.exit(main())
