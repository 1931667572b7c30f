"""A single-process script, with the trait that its argument names."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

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

numbers = np.random.RandomState(0 if trait in ("seeded", "dropout") else None)
x = tf.placeholder(tf.float32, [None, 4])
weights = tf.Variable(tf.random_normal([4, 4]), name="weights")
centre = tf.Variable(tf.zeros([4]), name="centre")  # drift
inputs = tf.nn.dropout(x, rate=0.5) if trait == "dropout" else x
loss = tf.reduce_mean(tf.square(tf.matmul(inputs - centre, weights) - 1))
train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss, var_list=[weights])
follow = centre.assign(tf.reduce_mean(x, 0))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for step in range(1000):
        feed = {x: numbers.normal(size=(8, 4))}
        try:
            sess.run(train_op, feed)  # seeded, dropout
        except Exception:
            continue
        if trait == "drift" and step >= 40:
            sess.run(follow, feed)
print("has trained")
