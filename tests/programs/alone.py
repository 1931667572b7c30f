"""Runs where mpi4py cannot be imported, in environments that only look like a job."""

import os
import sys

import tensorflow.compat.v1 as tf

import graphsync as gs

sys.modules["mpi4py"] = None
tf.disable_v2_behavior()
os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="8", SLURM_PROCID="0", TF_CONFIG="{}")
gs.init(num_ps=1)
with tf.device(gs.replica_device_setter()):
    w = tf.Variable(1.0)
    train = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0)).minimize(3 * w)
with gs.Session() as sess:
    gs.initialize(sess)
    sess.run(train)
    print(f"{gs.rank()} of {gs.size()} by {gs.backend()}: {sess.run(w)}")
