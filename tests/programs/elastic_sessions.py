"""Opens sessions one after another. The second is killed once, and an Estimator is stopped once."""

import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

import tensorflow.compat.v1 as tf

import graphsync as gs

folder = Path(sys.argv[1])
tf.disable_v2_behavior()
tf.logging.set_verbosity(tf.logging.ERROR)
gs.init()


class Steps(tf.train.SessionRunHook):
    def __init__(self, name, at=None, number=None):
        self.name, self.at, self.number = name, at, number

    def after_create_session(self, session, coord):
        self.step = tf.train.get_global_step()
        self.start = session.run(self.step)

    def after_run(self, run_context, run_values):
        step, mark = run_context.session.run(self.step), folder / f"{self.name}.{gs.rank()}"
        if step == self.at and not mark.exists():
            mark.touch()
            if self.number == signal.SIGKILL:
                self.end(run_context.session)
            gs.barrier()
            os.kill(os.getpid(), self.number)

    def end(self, session):
        print(f"\nsteps: {self.name} {self.start} to {session.run(self.step)}", flush=True)


def build(follows_rows=False):
    """With `follows_rows`, a step fails unless it has the batch after the last step's."""
    rows = tf.data.Dataset.range(1000).shard(gs.size(), gs.rank()).batch(3)
    first = tf.data.make_one_shot_iterator(rows).get_next()[0]
    step = tf.train.get_or_create_global_step()
    checks = [tf.assert_equal(first, 3 * gs.size() * step + gs.rank())] if follows_rows else []
    weight = tf.Variable(1.0)
    with tf.control_dependencies(checks):
        loss = tf.square(weight * 1)
    optimizer = gs.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.9))
    return loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())


def train(steps, hook, **options):
    with tf.Graph().as_default():
        train_op, hooks = build()[1], [tf.train.StopAtStepHook(num_steps=steps), hook]
        with gs.MonitoredTrainingSession(hooks=hooks, **options) as sess:
            while not sess.should_stop():
                sess.run(train_op)


def model_fn(features, mode):
    loss, train_op = build(follows_rows=True)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


train(5, Steps("first"))
saving = {"checkpoint_dir": folder / "model", "save_checkpoint_steps": 3}
train(10, Steps("second", 7, signal.SIGKILL), **saving)
if importlib.util.find_spec("tensorflow_estimator"):
    # Each launch has a new folder, as a new chief would with no shared file system.
    estimator = tf.estimator.Estimator(model_fn, tempfile.mkdtemp(dir=folder))
    hooks = [gs.InitBarrierHook(), Steps("estimator", 2, signal.SIGTERM)]
    estimator.train(lambda: tf.zeros([1]), hooks, steps=6)
