"""Trains with several optimizers, and between the steps reads, sets, saves and restores slots."""

import batches
import numpy as np
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
optimizers = [
    tf.train.AdamOptimizer(0.05),
    tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True),
    tf.train.AdagradOptimizer(0.1),
    tf.train.FtrlOptimizer(0.1),
]
losses = []
for number in range(len(optimizers)):
    with tf.variable_scope(f"model_{number}", use_resource=number % 2 == 1):
        losses.append(batches.error(x, y))
train_op = tf.group([optimizer.minimize(loss) for optimizer, loss in zip(optimizers, losses)])
with tf.control_dependencies([train_op]):
    updated = tf.reduce_sum(tf.trainable_variables()[0].read_value())
moment = optimizers[0].get_slot(tf.trainable_variables()[0], "m")
scaled_loss = losses[0] * tf.reduce_sum(moment)
saver = tf.train.Saver()

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(2 * batches.STEPS):
        feeds = {x: batches.floats(i, 4), y: batches.floats(i, 2)}
        if i == 9:  # With fewer rows than workers, the chief runs it alone.
            feeds = {tensor: rows[:1] for tensor, rows in feeds.items()}
        print("loss:", *sess.run([*losses, updated], feeds))
        if i == 1:
            print("loss:", sess.run(moment).sum())
        elif i == 3:
            print("loss:", sess.run(scaled_loss, feeds))
        elif i == 5:
            saved = saver.save(sess, batches.model_path(), i)
        elif i == 7:
            moment.load(np.ones([4, 5]), sess)
        elif i == 11:
            saver.restore(sess, saved)
    saver.save(sess, batches.model_path(), i)
