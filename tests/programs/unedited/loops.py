"""A loop whose end depends on all rows, with seeded dropout inside, in both kinds of loop."""

import batches
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
weights = batches.variable("w", 4, 4)


def settle(x, rate):
    def turn(count, x):
        x = tf.nn.dropout(x, rate=rate, seed=1) if rate else x
        return count + 1, tf.tanh((x - tf.reduce_mean(x, 0)) @ weights)

    def goes_on(count, x):
        return (count < 4) & (tf.reduce_max(x) > 0.7)

    return tf.while_loop(goes_on, turn, (0, x), parallel_iterations=1)[1]


hidden = settle(x, 0.1)
tf.enable_control_flow_v2()
hidden += tf.stop_gradient(settle(x * 2, 0))
tf.disable_control_flow_v2()
train_op = tf.train.GradientDescentOptimizer(0.1).minimize(batches.error(hidden, y))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        sess.run(train_op, {x: batches.floats(i, 4), y: batches.floats(i, 2)})
    tf.train.Saver().save(sess, batches.model_path())
