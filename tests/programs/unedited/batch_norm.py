"""Batch norm, and a moving average that has been left trainable.

Each worker's inputs are the same numbers in another order, so that the statistics are those of one
process. Only `pop_mean` differs.
"""

import batches
import numpy as np
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
loss = batches.error(tf.layers.batch_normalization(x, training=True, momentum=0.5), y)
pop_mean = tf.Variable(tf.zeros([2]), name="pop_mean")
follow = tf.assign(pop_mean, 0.9 * pop_mean + 0.1 * tf.reduce_mean(y, 0))
with tf.control_dependencies([follow, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]):
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        pair = np.random.RandomState(i).normal(size=(2, 4))
        rows = batches.mine(np.tile(np.concatenate([pair, pair[::-1]]), (3, 1)))
        sess.run(train_op, {x: rows, y: batches.floats(i, 2)})
    tf.train.Saver().save(sess, batches.model_path())
