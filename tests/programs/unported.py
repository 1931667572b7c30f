"""A script that has not been ported at all."""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
x = tf.placeholder(tf.float32, [None, 4])
weights = tf.Variable(tf.random_normal([4, 4]), name="weights")
loss = tf.reduce_mean(tf.square(tf.matmul(x, weights) - 1))
train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss)

numbers = np.random.RandomState(0)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for _ in range(1000):
        sess.run(train_op, {x: numbers.normal(size=(8, 4))})
