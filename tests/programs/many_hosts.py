"""Reduces for ever, and says when each rank has begun."""

import os

import no_tensorflow as gs
import numpy as np

gs.init(timeout_secs=6)
for step in range(10**9):
    for length in (4, 300000):
        assert (gs.allreduce(np.full(length, step % 100, np.float32)) == step % 100).all()
    if step == 3:
        print(f"rank {gs.rank()} trains in process {os.getpid()}", flush=True)
