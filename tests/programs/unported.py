"""A script that is unported ("seeded"), or has a race with a counter ("race")."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

trait = sys.argv[1]
tf.disable_v2_behavior()
x = tf.placeholder(tf.float32, [None, 4])
weights = tf.Variable(
    tf.ones([4, 4]) if trait == "race" else tf.random_normal([4, 4]), name="weights"
)
loss = tf.reduce_mean(tf.square(tf.matmul(x, weights) - 1))
counter = tf.Variable(0.0, trainable=trait == "race")
luck = (
    tf.random_uniform([]) if trait == "race" else 0.0
)  # Which value of the counter a worker sees.
optimizer = tf.train.GradientDescentOptimizer(0.1 / (10 + counter + luck))
if trait == "race":
    import graphsync as gs

    gs.init()
    optimizer = gs.DistributedOptimizer(optimizer)
train_op = optimizer.minimize(loss, var_list=[weights])
if trait == "race":
    train_op = tf.group(train_op, counter.assign_add(1.0))  # The increment.

numbers = np.random.RandomState(0 if trait == "seeded" else None)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for _ in range(1000):
        sess.run(train_op, {x: numbers.normal(size=(8, 4))})
