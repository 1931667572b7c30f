"""Joins the job that TF_CONFIG describes, reduces once, and stays until it is killed."""

import time

import numpy as np

import graphsync as gs

gs.init(block_ps=False)
if gs.is_ps():
    print("ready", flush=True)
else:
    total = gs.allreduce(np.full(700000, gs.rank() + 1.0), "sum")
    print(f"ready: {set(total.tolist())} by {gs.backend()}, {gs.local_size()} here", flush=True)
time.sleep(300)
