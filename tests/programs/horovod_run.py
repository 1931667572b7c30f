"""Starts its own workers, as a notebook does."""

import horovod
import numpy as np


def work(scale, large, fails=False):
    import horovod.tensorflow as hvd

    hvd.init()
    print("from worker", hvd.rank())
    assert not (fails and hvd.rank())
    return hvd.rank(), int(scale * large[-1] * sum(hvd.allgather_object(1)))


print("results:", horovod.run(work, (3, np.ones(10**5)), np=2, use_mpi=True), flush=True)
try:
    horovod.run(work, (3, [1]), {"fails": True}, num_proc=2)
except RuntimeError:
    print("raised")
