"""tf.data in a MonitoredTrainingSession, with an average of the weights."""

import batches
import tensorflow.compat.v1 as tf

loss = batches.error(*tf.data.make_one_shot_iterator(batches.dataset().prefetch(2)).get_next())
step = tf.train.get_or_create_global_step()
rate = tf.train.exponential_decay(0.05, step, 2, 0.9)
tf.summary.scalar("loss", loss)
with tf.control_dependencies([tf.train.RMSPropOptimizer(rate).minimize(loss, step)]):
    train_op = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())

with tf.train.MonitoredTrainingSession(
    checkpoint_dir=batches.folder(), save_checkpoint_steps=3
) as sess:
    while not sess.should_stop():
        sess.run(train_op)
