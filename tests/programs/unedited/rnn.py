"""A loop over time, with gradients that are clipped by their global norm."""

import batches
import tensorflow.compat.v1 as tf

inputs, targets = tf.placeholder(tf.float32, [None, 5, 4]), tf.placeholder(tf.float32, [None, 3])
into, across = batches.variable("into", 4, 3), batches.variable("across", 3, 3)
states = tf.scan(
    lambda state, x: tf.tanh(tf.matmul(x, into) + tf.matmul(state, across)),
    tf.transpose(inputs, [1, 0, 2]),
    tf.zeros_like(targets),
)
loss = tf.reduce_mean(tf.square(states[-1] - targets))
rate = tf.Variable(0.0, trainable=False)
gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, tf.trainable_variables()), 0.1)
optimizer = tf.train.GradientDescentOptimizer(rate)
train_op = optimizer.apply_gradients(zip(gradients, tf.trainable_variables()))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        sess.run(tf.assign(rate, 0.9**i))
        sess.run(train_op, {inputs: batches.floats(i, 5, 4), targets: batches.floats(i, 3)})
    tf.train.Saver().save(sess, batches.model_path())
