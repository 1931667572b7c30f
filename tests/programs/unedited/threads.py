"""Two graphs that train at once, each in a thread and a Session of its own."""

from concurrent.futures import ThreadPoolExecutor

import batches
import tensorflow.compat.v1 as tf


def train(rate):
    with tf.Graph().as_default(), tf.Session() as sess:
        x, y = batches.placeholders()
        train_op = tf.train.GradientDescentOptimizer(rate).minimize(batches.error(x, y))
        sess.run(tf.global_variables_initializer())
        for i in range(batches.STEPS):
            sess.run(train_op, {x: batches.floats(i, 4), y: batches.floats(i, 2)})
        return sess.run(tf.trainable_variables()[0])


with ThreadPoolExecutor(2) as threads:
    results = list(map(tf.Variable, threads.map(train, [0.1, 0.2])))
with tf.Session() as sess:
    sess.run(tf.variables_initializer(results))
    tf.train.Saver(results).save(sess, batches.model_path())
