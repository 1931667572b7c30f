"""Starts afresh or from the newest checkpoint, and goes back to the best one."""

import batches
import tensorflow.compat.v1 as tf


def train(until):
    tf.reset_default_graph()
    x, y = batches.placeholders()
    step = tf.train.get_or_create_global_step()
    train_op = tf.train.AdamOptimizer(0.05).minimize(batches.error(x, y), step)
    saver = tf.train.Saver()
    with tf.Session() as sess:
        state = tf.train.get_checkpoint_state(batches.folder())
        if state and state.model_checkpoint_path:
            saver.restore(sess, state.model_checkpoint_path)
        else:
            sess.run(tf.global_variables_initializer())
        for i in range(sess.run(step), until):
            sess.run(train_op, {x: batches.floats(i, 4), y: batches.floats(i, 2)})
            if i == until - 2:
                best = saver.save(sess, batches.model_path(), step)
        saver.restore(sess, best)
        assert sess.run(step) == until - 1


train(4)
train(batches.STEPS + 1)
