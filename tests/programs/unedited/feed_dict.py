"""Placeholders, summaries, a folder that is emptied first, and an export."""

import os
import shutil

import batches
import tensorflow.compat.v1 as tf

shutil.rmtree(batches.folder(), ignore_errors=True)
if not os.path.exists(batches.folder()):
    os.makedirs(batches.folder())
x, y = batches.placeholders()
loss = batches.error(x, y)
step = tf.train.get_or_create_global_step()
train_op = tf.train.AdamOptimizer(0.05).minimize(loss, step)
summary = tf.summary.scalar("loss", loss)
saver = tf.train.Saver()

sess = tf.InteractiveSession()
tf.global_variables_initializer().run()
writer = tf.summary.FileWriter(batches.folder(), sess.graph)
for i in range(batches.STEPS):
    feed = {x: batches.floats(i, 4), y: batches.floats(i, 2)}
    if i % 2:
        train_op.run(feed)
    else:
        writer.add_summary(sess.run([train_op, summary], feed)[1], i)
writer.close()
assert saver.save(sess, batches.model_path(), step) == batches.model_path() + "-8"
tf.saved_model.simple_save(sess, batches.folder() + "/export", {"x": x, "y": y}, {"loss": loss})
sess.close()
