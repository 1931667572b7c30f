"""Sparse gradients, in a graph of its own, with a table that is loaded by hand."""

import batches
import tensorflow.compat.v1 as tf

graph = tf.Graph()
with graph.as_default():
    words, labels = tf.placeholder(tf.int32, [None, 3]), tf.placeholder(tf.int32, [None])
    with tf.device("/cpu:0"):
        table = tf.Variable(tf.random_uniform([20, 4]), name="table")
        context = tf.reduce_mean(tf.nn.embedding_lookup(table, words), 1)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, batches.network(context))
    train_op = tf.train.AdagradOptimizer(0.3).minimize(loss)
    init_op, saver = tf.global_variables_initializer(), tf.train.Saver()

with tf.Session(graph=graph) as sess:
    init_op.run()
    sess.run(table.assign(batches.start(20, 4)))
    for i in range(batches.STEPS):
        sess.run(train_op, {words: batches.ids(i, 20, 3), labels: batches.ids(i, 2)})
    saver.save(sess, batches.model_path())
