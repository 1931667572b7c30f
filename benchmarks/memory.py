"""Measures a worker's extra memory, its growth over many steps, and time against model size."""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import re
from pathlib import Path

import common
import tensorflow.compat.v1 as tf
import workloads

MILLIONS = {"25.6 M in 161": 25.6, "deep MLP": 100.7}


def shared_mb() -> float:
    spans = re.findall(r"^(\w+)-(\w+) .*/dev/shm/#", Path("/proc/self/maps").read_text(), re.M)
    return sum(int(end, 16) - int(start, 16) for start, end in spans) / 2**20


def measure(contender: str, workload: str, steps: int) -> None:
    import contenders

    world = contenders.WORLD
    tf.disable_v2_behavior()
    with contenders.ALL[contender]() as (wrap, turn, *_), turn():
        if workload.isdigit():
            step = workloads.gradient_set([[int(workload) * 10**5]] * 10, world.rank, wrap)
        else:
            step = workloads.build(workload, world.rank, wrap)
        with tf.Session(config=common.one_thread()) as sess:
            sess.run(tf.global_variables_initializer())
            ctypes.CDLL(None).malloc_trim(0)  # What the initializers have left would hide a step.
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
            ms = common.median_ms(lambda: sess.run(step), 1, world)
            before = common.resident_mb()
            for _ in range(steps):
                sess.run(step)
            growth = common.resident_mb() - before
            if world.rank == 0:
                common.report(
                    ms=ms, peak=common.resident_mb("VmHWM"), growth=growth, shared=shared_mb()
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", nargs="+", default=["25", "250"], help="model sizes")
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--contenders", nargs="+", default=["graphsync", "Horovod"])
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return measure(*args.as_rank, args.steps)

    def run(contender: str, workload: str, steps: int = 0) -> dict[str, float]:
        return common.launch(2, __file__, f"--steps={steps}", "--as-rank", contender, workload)[0]

    common.print_machine()
    names = [n for n in args.contenders if n != "Horovod" or importlib.util.find_spec("horovod")]
    rows = []
    for workload in [*MILLIONS, *args.millions]:
        millions = MILLIONS.get(workload) or int(workload)
        floor = run("no communication", workload)["peak"]
        for name in names:
            got = run(name, workload)
            label = workload if workload in MILLIONS else f"{workload} M in 10"
            rows.append(
                [
                    label,
                    name,
                    millions * 4e6 / 2**20,
                    got["peak"] - floor,
                    got["shared"],
                    got["ms"] / millions,
                ]
            )
    common.print_table(
        ["2 ranks", "", "gradients, MB", "extra, MB", "shared, MB", "ms for 1 M values"], rows
    )
    whole, sharded = (run(name, "Adam MLP")["peak"] for name in ("graphsync", "graphsync, sharded"))
    print(f"\nAdam's slots take 192 MB. shard=True lowers the peak by {whole - sharded:.0f} MB.")
    growth = run("graphsync", "0.67 M in 6", args.steps)["growth"]
    print(f"\nA worker grew by {growth:.2f} MB over {args.steps:,} steps of the 0.67 M set.")


if __name__ == "__main__":
    main()
