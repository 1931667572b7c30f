"""The small real job that `graphsync doctor` runs on each backend."""

from __future__ import annotations

import json
import sys
import time

import numpy as np

import graphsync as gs
from graphsync.compat import tf
from graphsync.runtime import gpu_kernels

MARK = "graphsync probe: "
_VALUES = 1 << 21
_STEPS = 10


def main(backend: str) -> None:
    gs.init(0, backend=backend, timeout_secs=60)
    with tf.Graph().as_default():
        gradient = tf.Variable(np.full(_VALUES, gs.rank() + 1, np.float32), use_resource=True)
        (total,) = gs.reduce_gradients([tf.identity(gradient)], "sum")
        step = total.op
        with gs.Session() as sess:
            sess.run(gradient.initializer)
            is_right = np.all(sess.run(total) == sum(range(gs.size() + 1)))
            sess.run(step)
            began = time.perf_counter()
            for _ in range(_STEPS):
                sess.run(step)
            seconds = (time.perf_counter() - began) / _STEPS
    if not is_right:
        gs.abort("the sum is wrong")
    gpus = gs.allgather_object(gpu_kernels.describe_gpus())
    if gs.is_chief():
        print(f"\n{MARK}{json.dumps({'gpus': gpus, 'rate': 4 * _VALUES / seconds / 1e9})}\n")


if __name__ == "__main__":
    main(sys.argv[1])
