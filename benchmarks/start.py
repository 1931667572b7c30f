"""Times what each separate allreduce adds to a job's start: building it, and its first run."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import statistics
import time

import common
import tensorflow.compat.v1 as tf

MODULES = {"graphsync": "graphsync.horovod", "Horovod": "horovod.tensorflow"}


def measure(contender: str, ops: int) -> None:
    tf.disable_v2_behavior()
    hvd = importlib.import_module(MODULES[contender])
    hvd.init()
    for _ in range(3):
        with tf.Graph().as_default(), tf.Session(config=common.one_thread()) as sess:
            fed = tf.placeholder(tf.float32, [16])
            values = [fed + number for number in range(ops)]
            began = time.perf_counter()
            means = list(map(hvd.allreduce, values))
            built = time.perf_counter()
            sess.run(means, {fed: range(16)})
            common.report(building=built - began, running=time.perf_counter() - built)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=300)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return measure(args.as_rank, args.ops)
    common.print_machine()
    rows = []
    for name in MODULES if importlib.util.find_spec("horovod") else ["graphsync"]:
        reports = common.launch(2, __file__, "--ops", str(args.ops), "--as-rank", name)
        seconds = [statistics.median(r[part] for r in reports) for part in ("building", "running")]
        rows.append([name, *(1000 * each / args.ops for each in seconds)])
    common.print_table([f"{args.ops} ops on 2 ranks, ms an op", "building", "first run"], rows)


if __name__ == "__main__":
    main()
