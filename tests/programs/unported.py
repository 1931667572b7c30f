"""A single-process script, with the trait that its argument names."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2

trait = sys.argv[1]
if trait == "eager":
    tf.enable_eager_execution()
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        square = weight * weight
    tape.gradient(square, [weight])  # eager
tf.disable_v2_behavior()
if trait == "horovod":
    import horovod.tensorflow  # noqa: F401  # horovod
if trait == "server":
    tf.train.Server.create_local_server()  # server
if trait == "ported":
    import graphsync as gs

    gs.DistributedOptimizer(tf.train.AdamOptimizer())  # ported

numbers = np.random.RandomState(0 if trait in ("seeded", "dropout", "keras") else None)
x = tf.placeholder(tf.float32, [None, 4])
weights = tf.Variable(tf.random_normal([4, 4]), name="weights")  # rate, tokens
centre = tf.Variable(tf.zeros([4]), name="centre")  # drift, race and drift
inputs = tf.nn.dropout(x, rate=0.5) if trait == "dropout" else x
loss = tf.reduce_mean(tf.square(tf.matmul(inputs - centre, weights) - 1))
counter = tf.Variable(0.0, trainable=trait == "race")
luck = tf.random_uniform([]) if trait.startswith("race") or trait == "rate" else 0.0
optimizer = tf.train.GradientDescentOptimizer(0.1 / (10 + counter + luck))
train_op = optimizer.minimize(loss, var_list=[weights])
if trait == "rate":
    with tf.control_dependencies([train_op]):
        train_op = counter.assign_add(1.0)
elif trait == "tokens":
    train_op = tf.group(train_op, counter.assign_add(tf.reduce_mean(tf.abs(x))))
elif trait.startswith("race"):  # `luck` stands for which value of the counter a worker sees.
    train_op = tf.group(train_op, counter.assign_add(1.0))  # The increment.
follow = centre.assign(tf.reduce_mean(x, 0))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    if trait == "callable":
        fixed = tf.train.GradientDescentOptimizer(0.01).minimize(tf.nn.l2_loss(weights))
        for step in [sess.make_callable(fixed)] * 1000:
            step()  # callable
    if trait == "keras":  # As its backend runs a graph.
        options = config_pb2.CallableOptions(feed=[x.name], fetch=[loss.name])
        options.target.append(train_op.name)
        for step in [sess._make_callable_from_options(options)] * 1000:
            (value,) = step(numbers.normal(size=(8, 4)).astype(np.float32))  # keras
    for step in range(1000):
        feed = {x: numbers.normal(size=(8, 4))}
        try:
            sess.run(train_op, feed)  # seeded, dropout
        except Exception:
            continue
        if trait.endswith("drift") and step >= 40:
            sess.run(follow, feed)
    if trait == "race":
        tf.train.Saver().save(sess, sys.argv[2])
    print("has trained to", sess.run(weights).tobytes().hex())
