"""Trains on MNIST while workers come and go. Kill one, or change what hosts.sh prints.

echo 'echo localhost:2' >hosts.sh && chmod +x hosts.sh
graphsync run --min-workers 1 --max-workers 4 --host-discovery-script hosts.sh examples/elastic.py
"""

from __future__ import annotations

import argparse

import mnist_data
import tensorflow.compat.v1 as tf

import graphsync as gs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
epochs = parser.parse_args().epochs

tf.disable_v2_behavior()
gs.init()
train, test = mnist_data.load(mnist_data.SAMPLE_DIR)
sampler = gs.RowSampler(len(train.labels), batch_size=128)

images, labels = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int64, [None])
logits = tf.matmul(images / 255, tf.Variable(tf.zeros([784, 10]))) + tf.Variable(tf.zeros([10]))
loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
optimizer = gs.DistributedOptimizer(tf.train.AdamOptimizer(0.003), weight=tf.size(labels))
train_op = optimizer.minimize(loss)


@gs.elastic
def fit(state: gs.State) -> None:
    while state.step < epochs * sampler.steps_per_epoch:
        rows = sampler.rows(state.step)
        state.sess.run(train_op, {images: train.images[rows], labels: train.labels[rows]})
        state.step += 1
        if gs.is_chief() and state.step % sampler.steps_per_epoch == 0:
            print(f"epoch {state.step // sampler.steps_per_epoch} on {gs.size()} worker(s)")
        state.commit(only_if_due=True)


with gs.Session() as sess:
    gs.initialize(sess)
    fit(gs.State(sess=sess, step=0))
    if gs.is_chief():
        print(
            f"test accuracy: {sess.run(accuracy, {images: test.images, labels: test.labels}):.4f}"
        )
