"""Catches what goes wrong in its steps, and trains on. Text and sparse tensors are its input."""

import batches
import numpy as np
import tensorflow.compat.v1 as tf


def checked(losses):
    if losses.max() > 100:
        raise ValueError("too large")
    return losses


x, labels = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int32, [None])
texts = tf.placeholder(tf.string, [None])
words = tf.string_split(texts)
words = tf.SparseTensor(
    words.indices, tf.strings.to_hash_bucket(words.values, 9), words.dense_shape
)
bags = tf.nn.embedding_lookup_sparse(batches.variable("words", 9, 4), words, None, combiner="mean")
logits = batches.network(x + bags) + x[:, :2]
losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
seen = tf.reduce_sum(tf.py_func(checked, [losses], tf.float32) * losses)
step = tf.train.get_or_create_global_step()
with tf.control_dependencies([seen]):
    train_op = tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_mean(losses), step)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        feed = {x: batches.floats(i, 4), labels: batches.ids(i, 2)}
        feed[texts] = [f"a {n} {n * i}" for n in range(batches.ROWS)]
        if i in (2, 3):
            feed[labels][-1 if i == 2 else 0] = 5
        if i == 5:
            feed[x] *= np.float32(1000)
        try:
            print("loss:", sess.run([seen, train_op], feed)[0])
        except tf.errors.InvalidArgumentError as error:
            cause = "too large" if i == 5 else error.message.split("Label values: ")[1][:13]
            assert cause in error.message
            print("caught:", error.op.name, cause)
    tf.train.Saver().save(sess, batches.model_path())
