"""elastic_training.py HOW FOLDER STEPS: trains a model whose weights show every step and row.

With STEPS 0 it goes on until FOLDER has a file "finish". A file "raise" makes it raise.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs

ROWS, BATCH = 23, 5
DATA = np.random.RandomState(0).normal(size=(ROWS, 4))
SAMPLER = gs.RowSampler(ROWS, BATCH, seed=3)


def build(wrap, ballast=0):
    rows = tf.placeholder(tf.int32, [None])
    start = np.linspace(-1, 1, 3)
    weights, seen = tf.Variable(start, name="weights"), tf.Variable(np.zeros(ROWS), name="seen")
    tf.Variable(tf.zeros([ballast]), trainable=False, name="ballast")
    x, count = tf.gather(DATA, rows), tf.size(rows)
    error = tf.reduce_mean(tf.square(tf.reduce_sum(x[:, :3] * weights, 1) - x[:, 3]))
    visits = tf.reduce_sum(tf.one_hot(rows, ROWS, dtype=tf.float64), 0)
    step = tf.train.get_or_create_global_step()
    train = wrap(tf.train.AdamOptimizer(0.01), count).minimize(error, step, [weights])
    with tf.control_dependencies([train]):
        train = seen.assign_add(gs.allreduce(visits, "sum"))
    return rows, train.op, step, {"weights": weights, "seen": seen, "step": step}


def reference(steps):
    with tf.Graph().as_default():
        rows, train, _, results = build(lambda optimizer, _: optimizer)
        with tf.Session() as sess:
            sess.run(tf.global_variables_initializer())
            for step in range(steps):
                sess.run(train, {rows: SAMPLER.batch(step)})
            return sess.run(results)


def main(how, folder, steps):
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.ERROR)
    gs.init()
    shard = how == "sharded"
    rows, train, step, results = build(
        lambda optimizer, count: gs.DistributedOptimizer(optimizer, weight=count, shard=shard),
        int(os.environ.get("BALLAST", 0)),
    )
    noise, read_step = tf.random_uniform([]), tf.identity(step)

    def begin(sess):
        at, draws = sess.run(read_step), f"{sess.run(noise)} {np.random.rand()}"
        print(f"draws: {draws}\nstart: {gs.rank()} {gs.size()} {os.getpid()} {at}", flush=True)
        return at

    def take_step(sess, number):
        if (folder / "raise").exists() and gs.rank() == gs.size() - 1:
            raise ValueError("the script's own mistake")
        sess.run(train, {rows: SAMPLER.rows(number)})
        if gs.is_chief():
            print(f"done: {number + 1}", flush=True)
        time.sleep(0.02 * (not (folder / "hurry").exists()))

    def finish(sess):
        if gs.is_chief():
            np.savez(str(folder / "result"), **sess.run(results))

    def is_over():
        return not steps and gs.broadcast((folder / "finish").exists())

    @gs.elastic
    def train_with(state):
        assert begin(state.sess) == state.step
        while state.step < (steps or np.inf) and not is_over():
            take_step(state.sess, state.step)
            state.step += 1
            state.commit(only_if_due=how == "lazy state")
        finish(state.sess)

    if how.endswith("state"):
        with gs.Session() as sess:
            gs.initialize(sess)
            return train_with(gs.State(sess=sess, step=0))
    hooks = [tf.train.StopAtStepHook(num_steps=steps or 10**9), tf.train.FinalOpsHook(results)]
    if how == "hook":
        session = tf.train.MonitoredTrainingSession(hooks=[*hooks, gs.InitBarrierHook()])
    else:
        session = gs.MonitoredTrainingSession(hooks=hooks)
    with session as sess:
        number = sess.run_step_fn(lambda step_context: begin(step_context.session))
        while not sess.should_stop() and not is_over():
            take_step(sess, number)
            number += 1
    if gs.is_chief():
        np.savez(str(folder / "result"), **hooks[1].final_ops_values)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
