"""Trains with shard=True on simulated GPUs. Worker 1 is killed once, after a commit."""

import os
import signal

import tensorflow.compat.v1 as tf
from gpu_scenarios import Descent, Model, batch, check_equal, total

import graphsync as gs

tf.disable_v2_behavior()
gs.init()
model = Model(optimizer=gs.DistributedOptimizer(Descent(), op="sum", shard=True))


@gs.elastic
def train(state):
    start = state.step
    while state.step < 4:
        if (start, state.step, gs.rank()) == (0, 2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        sess.run(model.train_op, {model.fed: batch(state.step, gs.rank())})
        state.step += 1
        state.commit()
    check_equal("the weights", sess.run(model.weights), model.expected - sum(map(total, range(4))))
    print(f"from step {start} by {gs.backend()}", flush=True)


with gs.Session() as sess:
    gs.initialize(sess)
    train(gs.State(sess=sess, step=0))
