"""Batch norm, dropout under a seed, and an evaluation between the steps."""

import batches
import tensorflow.compat.v1 as tf

x, y = batches.placeholders()
tf.set_random_seed(1)
training = tf.placeholder(tf.bool, [])
images = tf.layers.batch_normalization(x[:, None, None], training=training, momentum=0.5)
loss = batches.error(tf.layers.dropout(images[:, 0, 0], training=training), y)
pop_mean = tf.Variable(tf.zeros([2]), name="pop_mean")
follow = tf.assign(pop_mean, 0.9 * pop_mean + 0.1 * tf.reduce_mean(y, 0))
with tf.control_dependencies([follow, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]):
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        rows = 1 if i == 3 else None  # Too few to split, and the draws must go on from there.
        feed = {x: batches.floats(i, 4)[:rows], y: batches.floats(i, 2)[:rows]}
        sess.run(train_op, {training: True, **feed})
        print("loss:", sess.run(loss, {training: False, **feed}))
    tf.train.Saver().save(sess, batches.model_path())
