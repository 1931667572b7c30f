"""A single-process script that needs much memory: too_large.py WAY FOLDER."""

import resource
import sys

import numpy as np
import psutil
import tensorflow.compat.v1 as tf

way, folder = sys.argv[1:]
tf.disable_v2_behavior()
tf.set_random_seed(1)
numbers = np.random.RandomState(0)
lengths = [8, 8, 1000, 8] if way == "rows" else [8, 8, 8]
batches = tf.data.Dataset.from_generator(
    lambda: (numbers.zipf(1.2, [64, length]) % 10**5 for length in lengths), tf.int32, [64, None]
)
ids = tf.data.make_one_shot_iterator(batches).get_next()
shape = [1_500_000 if way == "table" else 10**5, 64]
table = tf.get_variable("table", shape, initializer=tf.truncated_normal_initializer(stddev=0.5))
x = tf.nn.embedding_lookup(table, ids * 7 % shape[0])
for layer in range(12):
    x = tf.nn.dropout(tf.tanh(x + tf.get_variable(f"bias{layer}", [64])), rate=0.05)  # A layer.
loss = tf.reduce_mean(tf.square(x - 0.5))
train_op, saver = tf.train.GradientDescentOptimizer(10.0).minimize(loss), tf.train.Saver()

with tf.Session() as sess:
    print("start:", psutil.Process().memory_info().rss >> 20, flush=True)
    latest = tf.train.latest_checkpoint(folder)
    if latest:
        saver.restore(sess, latest)
    else:
        sess.run(tf.global_variables_initializer())
    print("loss:", *(sess.run([loss, train_op])[0] for _ in lengths))  # The step.
    saver.save(sess, folder + "/model")
print("peak:", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
