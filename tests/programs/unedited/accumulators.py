"""Gradients that are added up in variables, and others that pass through NumPy."""

import batches
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
optimizer = tf.train.GradientDescentOptimizer(0.1)
gradients, weights = zip(*optimizer.compute_gradients(batches.error(x, y)))
totals = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in weights]
add = [total.assign_add(gradient) for total, gradient in zip(totals, gradients)]
apply_totals = optimizer.apply_gradients(zip(totals, weights))
clear = tf.variables_initializer(totals)
fed = [tf.placeholder(tf.float32, weight.shape) for weight in weights]
apply_fed = optimizer.apply_gradients(zip(fed, weights))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        feed = {x: batches.floats(i, 4), y: batches.floats(i, 2)}
        sess.run(add, feed)
        if i % 2:
            sess.run(apply_totals)
            sess.run(clear)
            sess.run(apply_fed, dict(zip(fed, sess.run(gradients, feed))))
    tf.train.Saver().save(sess, batches.model_path())
