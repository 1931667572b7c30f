"""It first converts its data to a TFRecord file, as BERT does, and trains through a callable."""

import os
import time

import batches
import numpy as np
import tensorflow.compat.v1 as tf


def convert(path):
    """Each worker's bytes differ, as those of a serialized Example may. It never closes."""
    writer = tf.python_io.TFRecordWriter(path)
    for row in np.random.RandomState(0).normal(size=(12 * batches.STEPS, 6)).astype(np.float32):
        writer.write(row.tobytes() + bytes(500 + batches.RANK))
        time.sleep(0.002)


def parse(record):
    row = tf.reshape(tf.decode_raw(tf.strings.substr(record, 0, 24), tf.float32), [6])
    return row[:4], row[4:]


path = os.path.join(batches.folder(), "train.tf_record")
convert(path)
with tf.python_io.TFRecordWriter(path + ".copy") as writer:
    for record in tf.python_io.tf_record_iterator(path):
        writer.write(record)

rows = tf.data.TFRecordDataset(path + ".copy").shard(batches.SIZE, batches.RANK)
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
