"""Trains for 300 steps, and says who it is at step 20. Usage: stoppable.py STYLE FOLDER"""

import os
import sys
import time

import tensorflow.compat.v1 as tf

import graphsync as gs
import graphsync.horovod as hvd

style, folder = sys.argv[1:]
tf.disable_v2_behavior()
gs.init()


class Pace(tf.train.SessionRunHook):
    """It hurries once a checkpoint has been restored."""

    def after_create_session(self, session, coord):
        self.start = self.step = session.run(tf.train.get_global_step())

    def after_run(self, run_context, run_values):
        self.step += 1
        if self.step == 20 and not self.start:
            print(f"pid of {gs.rank()}: {os.getpid()}.", flush=True)
        time.sleep(0.1 if self.step > 20 and not self.start else 0)


def model(features=None, mode=None):
    with tf.device(gs.replica_device_setter()):
        loss = tf.get_variable("w", initializer=0.0) * 1.0
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
        step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    return step if mode is None else tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


if style == "estimator":
    hooks = [gs.InitBarrierHook(), Pace()]
    tf.estimator.Estimator(model, folder).train(lambda: tf.constant(0), hooks, max_steps=300)
else:
    train_op, hooks = model(), [Pace(), tf.train.StopAtStepHook(last_step=300)]
    if style == "stand_in":
        sess = tf.train.MonitoredTrainingSession(
            checkpoint_dir=folder if gs.is_chief() else None,
            hooks=[hvd.BroadcastGlobalVariablesHook(0), *hooks],
        )
    else:
        sess = gs.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks)
    with sess:
        while style == "never_asks" or not sess.should_stop():
            sess.run(train_op)
print("trained", flush=True)
