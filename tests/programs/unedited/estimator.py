"""An Estimator that trains, evaluates, trains on and exports."""

import batches
import tensorflow.compat.v1 as tf


def model_fn(features, labels, mode):
    output = batches.network(features["x"])
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, output)
    loss = tf.losses.mean_squared_error(labels, output)
    train_op = tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def input_fn():
    return batches.dataset().map(lambda x, y: ({"x": x}, y))


estimator = tf.estimator.Estimator(model_fn, batches.folder())
estimator.train(input_fn, max_steps=5)
assert estimator.evaluate(input_fn)["global_step"] == 5
estimator.train(input_fn, max_steps=batches.STEPS)
receiver = tf.estimator.export.build_raw_serving_input_receiver_fn({"x": batches.placeholders()[0]})
exported = estimator.export_saved_model(batches.folder() + "/export", receiver)
assert tf.saved_model.contains_saved_model(exported.decode())
