"""A Supervisor, whose threads save and write summaries by the clock."""

import batches
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
step = tf.train.get_or_create_global_step()
train_op = tf.train.AdadeltaOptimizer(1.0).minimize(batches.error(x, y), step)
tf.summary.histogram("weights", tf.trainable_variables()[0])

supervisor = tf.train.Supervisor(logdir=batches.folder(), save_summaries_secs=0.05)
with supervisor.managed_session() as sess:
    for i in range(batches.STEPS):
        sess.run(train_op, {x: batches.floats(i, 4), y: batches.floats(i, 2)})
    supervisor.coord.request_stop()
    supervisor.coord.join()
    supervisor.saver.save(sess, batches.model_path(), step)
