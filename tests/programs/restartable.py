"""Trains from its checkpoint. It kills a worker on the first launch, and the ps on the second."""

import os
import signal
import sys
from pathlib import Path

import tensorflow.compat.v1 as tf

import graphsync as gs

folder = Path(sys.argv[1])
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "2":
    (folder / "ps").write_text(str(os.getpid()))
tf.disable_v2_behavior()
gs.init()
with tf.device(gs.replica_device_setter()):
    w, step = tf.Variable(1.0, name="w"), tf.train.get_or_create_global_step()
    loss = tf.square(w - tf.cast(step, tf.float32) * gs.rank())
    train = gs.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.5)).minimize(loss, step)
with gs.MonitoredTrainingSession(checkpoint_dir=folder, save_checkpoint_steps=2) as sess:
    start = sess.run(step)
    print(f"starting at step {start}")
    for number in range(start, 10):
        if gs.rank() == 1 and (start, number) == (0, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        if gs.rank() == 1 and (start, number) == (2, 7):
            os.kill(int((folder / "ps").read_text()), signal.SIGKILL)
        sess.run(train)
        sess.run(step)  # By now the chief has saved.
        gs.barrier()
