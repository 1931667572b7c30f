"""It first converts its data to a TFRecord file, as BERT does, and trains through a callable."""

import os

import batches
import numpy as np
import tensorflow.compat.v1 as tf


def convert(path):
    writer = tf.python_io.TFRecordWriter(path)
    for row in (
        np.random.RandomState(0).normal(size=(batches.ROWS * batches.STEPS, 6)).astype(np.float32)
    ):
        writer.write(row.tobytes())


def parse(record):
    row = tf.reshape(tf.decode_raw(tf.strings.substr(record, 0, 24), tf.float32), [6])
    return row[:4], row[4:]


path = os.path.join(batches.folder(), "train.tf_record")
convert(path)
with tf.python_io.TFRecordWriter(path + ".copy") as writer:
    for record in tf.python_io.tf_record_iterator(path):
        writer.write(record)

rows = tf.data.TFRecordDataset(path + ".copy")
loss = batches.error(
    *tf.data.make_one_shot_iterator(rows.map(parse).batch(batches.ROWS)).get_next()
)
train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
with tf.Session() as sess:
    sess.make_callable(tf.global_variables_initializer())()
    train = sess.make_callable(train_op)
    for _ in range(batches.STEPS):
        train()
    tf.train.Saver().save(sess, batches.model_path())
