"""elastic_frameworks.py HOW FOLDER: asks for a second worker in the second epoch, kills the chief
in the third, and compares the result with that of a run in which nothing happens.

Every batch is the same, as Keras cannot resume in the middle of its data.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphsync as gs

how, folder = sys.argv[1], Path(sys.argv[2])
EPOCHS, STEPS = 4, 5
X = np.random.RandomState(0).normal(size=(4, 3)).astype(np.float32)
Y = X[:, :1] ** 2
resets = []


def disturb(done, state):
    if done == STEPS + 2 and gs.size() == 1:
        (folder / "listed").write_text("localhost:2")
        for _ in range(1200):
            state.commit()
            time.sleep(0.05)
    if done == 2 * STEPS + 3 and gs.is_chief() and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def mine(rows):
    return rows[gs.rank() :: gs.size()]


def horovod_session():
    import horovod.tensorflow as hvd
    from horovod.common.exceptions import HorovodInternalError  # noqa: F401

    v1 = tf.compat.v1
    v1.disable_v2_behavior()
    hvd.init()

    def build(wrap, x, y):
        weight = v1.Variable(tf.ones([3, 1]))
        loss = tf.reduce_mean(tf.square(tf.matmul(x, weight) - y))
        return weight, wrap(v1.train.AdamOptimizer(0.05)).minimize(loss)

    class WithHistory(hvd.elastic.TensorFlowState):
        history, saved_history = (), ()

        def save(self):
            super().save()
            self.saved_history = self.history

        def restore(self):
            super().restore()
            self.history = self.saved_history

        def sync(self):
            super().sync()
            self.history = hvd.broadcast_object(self.history)

    @hvd.elastic.run
    def train(state):
        while state.batch < EPOCHS * STEPS:
            disturb(state.batch, state)
            sess.run(train_op)
            state.batch += 1
            state.history += (state.batch,)
            state.commit()
        sess.run(train_op)
        state.restore()

    weight, train_op = build(hvd.DistributedOptimizer, mine(X), mine(Y))
    with v1.Session() as sess:
        sess.run(v1.global_variables_initializer())
        state = WithHistory(session=sess, batch=0)
        state.register_reset_callbacks([lambda: resets.append(hvd.size())])
        train(state)
        found = sess.run(weight)
    assert (resets, state.history) == ([2], tuple(range(1, 21))), (resets, state.history)
    with tf.Graph().as_default(), v1.Session() as sess:
        weight, train_op = build(lambda optimizer: optimizer, X, Y)
        sess.run(v1.global_variables_initializer())
        for _ in range(EPOCHS * STEPS):
            sess.run(train_op)
        return found, sess.run(weight)


def new_model(wrap):
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones")])
    model.build((None, 3))
    model.compile(wrap(tf.keras.optimizers.Adam(0.05)), "mse")
    return model


def beside_one_process(model):
    alone = new_model(lambda optimizer: optimizer)
    for _ in range(EPOCHS * STEPS):
        alone.train_on_batch(X, Y)
    return model.get_weights()[0], alone.get_weights()[0]


def horovod_keras():
    import horovod.tensorflow.keras as hvd

    hvd.init()
    model = new_model(hvd.DistributedOptimizer)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])
    callbacks = [
        hvd.elastic.CommitStateCallback(state, batches_per_commit=None if gs.size() == 1 else 2),
        tf.keras.callbacks.LambdaCallback(
            on_batch_begin=lambda batch, logs: disturb(state.epoch * STEPS + state.batch, state)
        ),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]

    @hvd.elastic.run
    def train(state):
        data = tf.data.Dataset.from_tensors((mine(X), mine(Y))).repeat()
        epochs = {"epochs": EPOCHS, "initial_epoch": state.epoch, "steps_per_epoch": STEPS}
        model.fit(data, callbacks=callbacks, verbose=0, **epochs)

    train(state)
    assert (resets, state.epoch, state.batch) == ([2], EPOCHS, 0), (resets, state.epoch)
    return beside_one_process(model)


def keras():
    from graphsync.horovod.keras import DistributedOptimizer

    gs.init()

    @gs.elastic
    def train(state):
        while len(state.losses) < EPOCHS * STEPS:
            disturb(len(state.losses), state)
            state.losses.append(float(state.model.train_on_batch(mine(X), mine(Y))))
            state.commit(only_if_due=True)
        return state.model

    return beside_one_process(train(gs.State(model=new_model(DistributedOptimizer), losses=[])))


np.testing.assert_allclose(*globals()[how](), rtol=1e-4)
print("as one process", flush=True)
