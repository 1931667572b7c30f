"""Times a training step under graphsync and its peers, in turn and repeatedly, in one launch."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import common
import tensorflow.compat.v1 as tf
import workloads

CONTENDERS = (
    "no communication;graphsync;graphsync, timeline;graphsync, NumPy;graphsync, mpi;"
    "graphsync, grpc;graphsync, op by op;Horovod;Horovod, cycle 0 ms;Horovod, cycle 0.5 ms;"
    "TensorFlow ring;flat MPI.Allreduce"
)


def add_arguments(parser: argparse.ArgumentParser, contenders: str, sets: list[str]) -> None:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(";")]

    parser.add_argument("--contenders", type=names, default=contenders, help="separated by ;")
    parser.add_argument("--workloads", type=names, default=sets, help="separated by ;")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each turn")


def rank_command(args: argparse.Namespace) -> list[str]:
    if importlib.util.find_spec("horovod") is None:
        print("Horovod is not installed, and is left out. benchmarks/run.sh installs it.")
        args.contenders = [name for name in args.contenders if not name.startswith("Horovod")]
    lists = [f"--{key}={';'.join(getattr(args, key))}" for key in ("contenders", "workloads")]
    return [__file__, "--as-rank", f"--repeats={args.repeats}", f"--seconds={args.seconds}", *lists]


def measure(args: argparse.Namespace) -> None:
    """Turns are short and many, so that a slow spell of the machine falls on all alike."""
    import contenders

    world = contenders.WORLD
    tf.disable_v2_behavior()
    with contextlib.ExitStack() as stack:
        field = {name: stack.enter_context(contenders.ALL[name]()) for name in args.contenders}
        for workload in args.workloads:
            with contextlib.ExitStack() as sessions:
                steps = {
                    name: sessions.enter_context(prepared(name, contender, workload, world))
                    for name, contender in field.items()
                }
                for name in args.contenders * args.repeats:
                    with field[name].turn():
                        ms = common.median_ms(steps[name], args.seconds, world)
                    if world.rank == 0:
                        common.report(contender=name, workload=workload, ms=ms)


@contextlib.contextmanager
def prepared(name: str, contender: Any, workload: str, world: Any) -> Iterator[Callable[[], Any]]:
    """Gives a function that takes a step. Afterwards it checks that the ranks still agree."""
    target, config = contender.target, common.one_thread()
    device = f"/job:worker/task:{world.rank}" if target else ""
    config.device_filters.extend([device] if target else [])
    with contender.turn(), tf.Graph().as_default(), tf.device(device), tf.container("benchmark"):
        step = workloads.build(workload, world.rank, contender.wrap)
        weights = tf.trainable_variables()[0]
        sess = tf.Session(target, config=config)
        sess.run(tf.global_variables_initializer())
        sess.run(step)
    with contextlib.closing(sess):
        yield lambda: (sess.run(step), contender.after_step())
        sums = world.allgather(float(sess.run(weights).sum()))
    if contender.averages and not math.isclose(min(sums), max(sums), rel_tol=1e-6):
        raise AssertionError(f"{name} let the ranks drift apart on {workload}")
    if target:
        tf.Session.reset(target, ["benchmark"], config)


def summarize(title: str, results: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Prints median milliseconds a step, and returns them by contender and workload."""
    samples: dict[str, dict[str, list[float]]] = {}
    for result in results:
        samples.setdefault(result["contender"], {}).setdefault(result["workload"], []).append(
            result["ms"]
        )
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
    print(f"Repeats differ by a factor of up to {spread:.2f}.")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, CONTENDERS, [*workloads.GRADIENT_SETS, "MNIST"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--json", type=Path, help="also write the medians here")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return measure(args)
    common.print_machine()
    command = rank_command(args)
    tables = {n: summarize(f"{n} ranks, ms a step", common.launch(n, *command)) for n in args.ranks}
    if args.json:
        args.json.write_text(json.dumps(tables, indent=1))


if __name__ == "__main__":
    sys.exit(main())
