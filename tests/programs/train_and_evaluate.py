"""Cluster code as it is usually written, with the two lines of a port. Its argument is a folder."""

import sys

import tensorflow.compat.v1 as tf

import graphsync as gs

tf.disable_v2_behavior()
gs.init()


def model(features, mode):
    w = tf.get_variable("w", initializer=0.0)
    loss, step = tf.square(w - features), None
    if mode == "train":
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
        step = optimizer.minimize(loss, tf.train.get_global_step())
    metrics = {"w": tf.metrics.mean(w)}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)


def data():
    return tf.data.Dataset.from_tensors(1.0 if config.is_chief else 3.0).repeat()


config = tf.estimator.RunConfig(sys.argv[1])
estimator = tf.estimator.Estimator(model, config=config)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(data, max_steps=10),
    tf.estimator.EvalSpec(data, steps=1, start_delay_secs=0, throttle_secs=1),
)
if config.task_type == "evaluator":
    print("evaluated w:", estimator.evaluate(data, steps=1)["w"], flush=True)
