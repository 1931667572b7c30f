"""What the benchmarks train. Each workload takes a rank and a wrapper for its optimizer."""

from __future__ import annotations

import functools
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

Wrap = Callable[[tf.train.Optimizer], tf.train.Optimizer]
SGD = tf.train.GradientDescentOptimizer


def _resnet50() -> list[list[int]]:
    shapes, channels = [[7, 7, 3, 64], [64], [64]], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            kernels = [[1, 1, channels, width], [3, 3, width, width], [1, 1, width, 4 * width]]
            kernels += [[1, 1, channels, 4 * width]] * (block == 0)
            shapes += [shape for kernel in kernels for shape in (kernel, kernel[3:], kernel[3:])]
            channels = 4 * width
    return [*shapes, [2048, 1000], [1000]]


GRADIENT_SETS = {
    "4 x 256": [[256]] * 4,
    "0.67 M in 6": [[784, 512], [512], [512, 512], [512], [512, 10], [10]],
    "200 x 4096": [[4096]] * 200,
    "25.6 M in 161": _resnet50(),
}


class _Scaling(SGD):
    """Its gradients are multiples of the variables, so a step is nearly all communication."""

    def __init__(self, rank: int) -> None:
        super().__init__(1e-4)
        self._factor = 0.5 + rank

    def compute_gradients(self, *_: Any, **__: Any) -> list[tuple[tf.Tensor, tf.Variable]]:
        return [(variable * self._factor, variable) for variable in tf.trainable_variables()]


def gradient_set(shapes: list[list[int]], rank: int, wrap: Wrap) -> tf.Operation:
    for shape in shapes:
        tf.Variable(tf.random_uniform(shape, seed=1))
    optimizer = wrap(_Scaling(rank))
    return optimizer.apply_gradients(optimizer.compute_gradients(None))


def _weights(*shape: int) -> tf.Variable:
    return tf.Variable(tf.random_normal(shape, stddev=np.prod(shape[:-1]) ** -0.5, seed=1))


def _dense(x: tf.Tensor, width: int) -> tf.Tensor:
    return tf.tensordot(x, _weights(int(x.shape[-1]), width), 1) + tf.Variable(tf.zeros([width]))


def _classify(logits: tf.Tensor, rank: int, wrap: Wrap, optimizer: Any = None) -> tf.Operation:
    labels = tf.random_uniform(logits.shape[:-1], 0, int(logits.shape[-1]), tf.int32, seed=rank)
    loss = tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )
    return wrap(optimizer or tf.train.MomentumOptimizer(0.001, 0.9)).minimize(loss)


def mnist(rank: int, wrap: Wrap) -> tf.Operation:
    """The network of examples/train.py, on 64 images a rank."""
    x = tf.random_uniform([64, 784], seed=rank)
    return _classify(_dense(tf.nn.relu(_dense(tf.nn.relu(_dense(x, 512)), 512)), 10), rank, wrap)


def deep_mlp(rank: int, wrap: Wrap) -> tf.Operation:
    """24 layers of 2048 x 2048, 101 M weights, on 8 rows a rank."""
    x = tf.random_uniform([8, 2048], seed=rank)
    for _ in range(24):
        x = tf.tanh(_dense(x, 2048))
    return _classify(x, rank, wrap)


def adam_mlp(rank: int, wrap: Wrap, rows: int = 8) -> tf.Operation:
    """24 layers of 1024 x 1024, 25 M weights, with Adam."""
    x = tf.random_uniform([rows, 1024], seed=rank)
    for _ in range(24):
        x = tf.tanh(_dense(x, 1024))
    return _classify(x, rank, wrap, tf.train.AdamOptimizer())


def convnet(rank: int, wrap: Wrap) -> tf.Operation:
    """Six 3 x 3 convolutions, 1.2 M weights, on 32 images of 32 x 32 a rank."""
    x = tf.random_uniform([32, 32, 32, 3], seed=rank)
    for width in (64, 128, 256):
        for _ in range(2):
            x = tf.nn.conv2d(x, _weights(3, 3, int(x.shape[-1]), width), [1] * 4, "SAME")
            x = tf.nn.relu(x + tf.Variable(tf.zeros([width])))
        x = tf.nn.max_pool(x, [1, 2, 2, 1], [1, 2, 2, 1], "SAME")
    return _classify(_dense(tf.reshape(x, [32, 4096]), 10), rank, wrap)


def transformer(rank: int, wrap: Wrap) -> tf.Operation:
    """Four layers of width 256, 3.7 M weights, on 16 sequences of 64 tokens a rank."""

    def normalize(x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [2], keep_dims=True)
        return (x - mean) * tf.rsqrt(variance + 1e-5) * tf.Variable(tf.ones([256]))

    x = tf.gather(_weights(1000, 256), tf.random_uniform([16, 64], 0, 1000, tf.int32, seed=rank))
    for _ in range(4):
        heads = tf.reshape(_dense(normalize(x), 768), [16, 64, 3, 4, 64])
        query, key, value = tf.unstack(tf.transpose(heads, [2, 0, 3, 1, 4]))
        mixed = tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 8), value)
        x += _dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [16, 64, 256]), 256)
        x += _dense(tf.nn.relu(_dense(normalize(x), 1024)), 256)
    return _classify(_dense(normalize(x), 1000), rank, wrap)


def embedding(rank: int, wrap: Wrap) -> tf.Operation:
    """A table of 1 M x 64, and 1,000 ids a rank."""
    rows = tf.gather(_weights(10**6, 64), tf.random_uniform([1000], 0, 10**6, tf.int32, seed=rank))
    return wrap(SGD(0.1)).minimize(tf.reduce_sum(tf.square(rows)))


def recommender(rank: int, wrap: Wrap, megabytes: int = 1000) -> tf.Operation:
    """Four tables of width 64, and a tower of 0.4 M weights, on 256 rows a rank.

    Each row has 20 ids for each table. They follow Zipf's law, as words and products do.
    """
    count, ids = table_rows(megabytes), []
    for number in range(4):
        ranks = tf.exp(tf.random_uniform([256, 20], 0, np.log(count), seed=4 * rank + number + 1))
        ids.append(tf.minimum(tf.cast(ranks, tf.int64) - 1, count - 1))
    return recommend(ids, tf.random_uniform([256], 0, 2, tf.int32, seed=rank), count, wrap)


def table_rows(megabytes: int) -> int:
    return megabytes * 10**6 // (4 * 64 * 4)


def recommend(ids: list[tf.Tensor], labels: tf.Tensor, count: int, wrap: Wrap) -> tf.Operation:
    tables = [tf.Variable(tf.fill([count, 64], 0.01)) for _ in ids]
    pooled = [tf.reduce_mean(tf.nn.embedding_lookup(*pair), 1) for pair in zip(tables, ids)]
    hidden = tf.nn.relu(_dense(tf.nn.relu(_dense(tf.concat(pooled, 1), 512)), 512))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=_dense(hidden, 2))
    return wrap(tf.train.AdagradOptimizer(0.01)).minimize(tf.reduce_mean(losses))


MODELS = {
    "MNIST": mnist,
    "deep MLP": deep_mlp,
    "Adam MLP": adam_mlp,
    "Adam MLP, 1 row": functools.partial(adam_mlp, rows=1),
    "convnet": convnet,
    "transformer": transformer,
    "embedding": embedding,
}


def build(name: str, rank: int, wrap: Wrap) -> tf.Operation:
    if name.endswith("'s gradients"):
        with tf.Graph().as_default():
            MODELS[name.partition("'")[0]](rank, lambda optimizer: optimizer)
            shapes = [variable.shape.as_list() for variable in tf.trainable_variables()]
        return gradient_set(shapes, rank, wrap)
    if name in MODELS:
        return MODELS[name](rank, wrap)
    return gradient_set(GRADIENT_SETS[name], rank, wrap)
