"""Trains a language model on shards of unequal length, in batches of unequal token counts.

graphsync run -n 3 examples/uneven_text.py

It then trains the same model in one process, on the joint batches, and compares the weights.
"""

from __future__ import annotations

import itertools

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs

WORDS, WIDTH, SENTENCES_IN_A_BATCH = 50, 16, 4


def batches_of(rank: int) -> list[list[np.ndarray]]:
    """Made-up sentences, in which each word is the one before plus 1 or 2."""
    numbers = np.random.RandomState(rank)
    lengths = numbers.randint(2, 5 + 10 * rank, (20 + 15 * rank, SENTENCES_IN_A_BATCH))
    return [[np.cumsum(numbers.randint(1, 3, n)) % WORDS for n in batch] for batch in lengths]


class Model:
    def __init__(self, is_distributed: bool) -> None:
        self.words, self.next_words = (tf.placeholder(tf.int32, [None]) for _ in range(2))
        table = tf.Variable(tf.random_normal([WORDS, WIDTH], seed=1), name="table")
        output = tf.Variable(tf.zeros([WIDTH, WORDS]), name="output")
        logits = tf.matmul(tf.nn.embedding_lookup(table, self.words), output)
        self.loss = tf.losses.sparse_softmax_cross_entropy(self.next_words, logits)
        optimizer = tf.train.AdagradOptimizer(0.5)
        if is_distributed:
            # The loss is a mean over this worker's tokens, so their number is its weight.
            optimizer = gs.DistributedOptimizer(optimizer, weight=tf.size(self.words))
        self.train_op = optimizer.minimize(self.loss)

    def train(self, sess: tf.Session, sentences: list[np.ndarray]) -> float:
        feed = {
            self.words: np.concatenate([sentence[:-1] for sentence in sentences]),
            self.next_words: np.concatenate([sentence[1:] for sentence in sentences]),
        }
        return sess.run([self.loss, self.train_op], feed)[0]


def train_together() -> list[np.ndarray]:
    with tf.Graph().as_default():
        model, batches = Model(is_distributed=True), batches_of(gs.rank())
        with gs.Session() as sess:
            gs.initialize(sess)
            losses = [model.train(sess, batch) for batch in batches]
            print(f"{len(losses)} batches, loss {losses[0]:.2f} to {losses[-1]:.2f}", flush=True)
            gs.join(sess)  # The others train on. Afterwards all have the last one's weights.
            return sess.run(tf.trainable_variables())


def train_alone() -> list[np.ndarray]:
    with tf.Graph().as_default():
        model = Model(is_distributed=False)
        with tf.Session() as sess:
            sess.run(tf.global_variables_initializer())
            for batches in itertools.zip_longest(*map(batches_of, range(gs.size())), fillvalue=[]):
                model.train(sess, [sentence for batch in batches for sentence in batch])
            return sess.run(tf.trainable_variables())


if __name__ == "__main__":
    tf.disable_v2_behavior()
    gs.init()
    together = train_together()
    if gs.is_chief():
        gap = max(np.abs(ours - theirs).max() for ours, theirs in zip(together, train_alone()))
        print(f"the weights differ from one process's by at most {gap:.1e}")
