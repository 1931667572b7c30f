"""An Estimator in BERT's shape: clipping, an optimizer of its own, and evaluation on the chief.

graphsync run -n 4 examples/estimator.py MODEL_DIR

It needs TensorFlow 2.15 or older. Run it again to resume after a signal.
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs


class DecayedDescent(tf.train.Optimizer):
    """Like BERT's optimizer, it has nothing but `apply_gradients`, and counts no steps."""

    def __init__(self, rate):
        super().__init__(False, "DecayedDescent")
        self.rate = rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        updates = [w.assign(w - self.rate * (g + 0.001 * w)) for g, w in grads_and_vars]
        return tf.group(*updates, name=name)


def model_fn(features, labels, mode):
    output = tf.linalg.matvec(features["x"], tf.get_variable("w", [3]))
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, output)
    loss = tf.losses.mean_squared_error(labels, output)
    if mode == tf.estimator.ModeKeys.EVAL:  # It has no collective, so one worker can run it.
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    step, weights = tf.train.get_global_step(), tf.trainable_variables()
    gradients = gs.reduce_gradients(tf.gradients(loss, weights))  # Before they are clipped.
    gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
    optimizer = DecayedDescent(tf.train.polynomial_decay(0.2, step, 200, 0.01))
    update = optimizer.apply_gradients(zip(gradients, weights))
    return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=tf.group(update, step.assign_add(1))
    )


def rows():
    x = np.random.RandomState(0).normal(size=(256, 3)).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices(({"x": x}, x @ np.float32([1, 2, 3])))


def serving_input():
    features = {"x": tf.placeholder(tf.float32, [None, 3])}
    return tf.estimator.export.ServingInputReceiver(features, features)


tf.disable_v2_behavior()
gs.init()
config = tf.estimator.RunConfig(sys.argv[1], session_config=gs.session_config())
estimator = tf.estimator.Estimator(model_fn, config=config)
estimator.train(
    lambda: rows().shard(gs.size(), gs.rank()).repeat().batch(8),
    hooks=[gs.InitBarrierHook()],
    max_steps=200,
)
if gs.is_chief():
    print(f"loss: {estimator.evaluate(lambda: rows().batch(64))['loss']:.3f}")
    estimator.export_saved_model(f"{sys.argv[1]}/export", serving_input)
