"""An input queue that runs dry, under a Coordinator."""

import batches
import tensorflow.compat.v1 as tf

data = [batches.all_steps(4), batches.all_steps(2)]
row = tf.train.slice_input_producer(data, num_epochs=1, shuffle=False)
loss = batches.error(*tf.train.batch(row, batches.ROWS))
train_op = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
saver = tf.train.Saver()

with tf.Session() as sess:
    sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    coordinator = tf.train.Coordinator()
    threads = tf.train.start_queue_runners(sess, coordinator)
    try:
        while not coordinator.should_stop():
            sess.run(train_op)
    except tf.errors.OutOfRangeError:
        saver.save(sess, batches.model_path())
    finally:
        coordinator.request_stop()
    coordinator.join(threads)
