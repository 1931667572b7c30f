"""A script for one card, which chooses it as its argument says. It writes into the mocks' log."""

import os
import sys

choice = sys.argv[1]
if choice != "visible":
    os.environ["CUDA_VISIBLE_DEVICES"] = choice

import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402

# The mock cards do no arithmetic, so their numbers mean nothing.
sys.modules["graphsync.auto.differences"].difference = lambda *_, **__: None
tf.disable_v2_behavior()
cards = tf.config.experimental.list_physical_devices("GPU")
if choice == "visible":
    tf.config.experimental.set_visible_devices(cards[2], "GPU")
for card in cards:
    tf.config.experimental.set_memory_growth(card, True)

words, rows = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.float32, [None, 64])
with tf.device("/gpu:1" if choice == "1" else None):
    hidden = tf.matmul(rows, tf.Variable(np.ones([64, 64], np.float32)))
    hidden *= tf.random_uniform(
        tf.shape(hidden), seed=1
    )  # Each worker takes its rows of the chief's.
    dense_loss = tf.nn.l2_loss(hidden)
    dense_step = tf.train.AdamOptimizer().minimize(dense_loss)
# Their sparse updates have only CPU kernels.
tables = [tf.Variable(np.ones([5000, 64], np.float32), use_resource=r) for r in (False, True)]
looked_up = tf.add_n([tf.nn.embedding_lookup(table, words) for table in tables])
sparse_loss = tf.nn.l2_loss(looked_up * rows)
sparse_step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(sparse_loss)

feeds = {words: np.arange(8), rows: np.ones([8, 64])}
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for turn in range(4):
        if turn == 2:
            with open(os.environ["MOCK_GPU_LOG"], "a") as log:
                print("STEADY", file=log)
        for fetch in (sparse_loss, sparse_step, dense_step):
            sess.run(fetch, feeds)
