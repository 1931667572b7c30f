"""Adds ops to its graph in every step, and fetches them with the train op."""

import batches
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
loss = batches.error(x, y)
train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(3 * batches.STEPS):
        feeds = {x: batches.floats(i, 4), y: batches.floats(i, 2)}
        print("loss:", *sess.run([loss * i, tf.reduce_mean(x), tf.group(train_op)], feeds)[:2])
    tf.train.Saver().save(sess, batches.model_path())
