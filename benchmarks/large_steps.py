"""Models whose steps take far more memory than their variables do.

Each takes its number of rows, and a function that wraps each block of layers. It returns its loss
and its feeds. Rows come first in every feed.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

Block = Callable[[tf.Tensor], tf.Tensor]
Wrap = Callable[[Block], Block]
Model = Any  # A loss, and a dict from placeholders to arrays.
_WORDS = 1000
_seeds = itertools.count(1)


def _weights(*shape: int, scale: float = 1.0) -> tf.Variable:
    deviation = scale * np.prod(shape[:-1]) ** -0.5
    return tf.Variable(tf.random_normal(shape, stddev=deviation, seed=next(_seeds)))


def _dense(width: int, new_width: int) -> Block:
    kernel, bias = _weights(width, new_width), tf.Variable(tf.zeros([new_width]))

    def apply(x: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(x, kernel) if x.shape.ndims == 2 else tf.tensordot(x, kernel, 1)
        return tf.nn.bias_add(product, bias)

    return apply


def _convolution(width: int, new_width: int, stride: int = 1) -> Block:
    kernel = _weights(3, 3, width, new_width, scale=2**0.5)
    return lambda x: tf.nn.conv2d(x, kernel, [1, stride, stride, 1], "SAME")


def _normalized(x: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
    return (x - mean) * tf.rsqrt(variance + 1e-6)


def _attention_block(width: int, length: int) -> Block:
    *projections, mix = (_dense(width, width) for _ in range(4))
    up, down = _dense(width, 4 * width), _dense(4 * width, width)

    def block(x: tf.Tensor) -> tf.Tensor:
        query, key, value = (
            tf.transpose(tf.reshape(project(x), [-1, length, 8, width // 8]), [0, 2, 1, 3])
            for project in projections
        )
        scores = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / (width // 8) ** 0.5)
        mixed = tf.transpose(tf.matmul(scores, value), [0, 2, 1, 3])
        x = _normalized(x + mix(tf.reshape(mixed, [-1, length, width])))
        return _normalized(x + down(tf.nn.relu(up(x))))

    return block


def _text(rows: int, length: int) -> tuple[tf.Tensor, tf.Tensor, dict[tf.Tensor, np.ndarray]]:
    """Words, and a mask that leaves each row a length of its own."""
    words, mask = (
        tf.placeholder(tf.int32, [None, length]),
        tf.placeholder(tf.float32, [None, length]),
    )
    numbers = np.random.RandomState(0)
    lengths = np.sort(numbers.randint(length // 8, length + 1, rows))
    feeds = {
        words: numbers.randint(_WORDS, size=[rows, length]).astype(np.int32),
        mask: (np.arange(length) < lengths[:, None]).astype(np.float32),
    }
    return words, mask, feeds


def _masked_mean(x: tf.Tensor, words: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    logits = _dense(int(x.shape[-1]), _WORDS)(x)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=words, logits=logits)
    return tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)


def transformer(
    rows: int, wrap: Wrap, length: int = 256, layers: int = 4, width: int = 128
) -> Model:
    words, mask, feeds = _text(rows, length)
    x = tf.gather(_weights(_WORDS, width, scale=30), words)
    for _ in range(layers):
        x = wrap(_attention_block(width, length))(x)
    return _masked_mean(x, words, mask), feeds


def _images(rows: int, side: int) -> tuple[tf.Tensor, tf.Tensor, dict[tf.Tensor, np.ndarray]]:
    images = tf.placeholder(tf.float32, [None, side, side, 3])
    labels, numbers = tf.placeholder(tf.int32, [None]), np.random.RandomState(0)
    feeds = {
        images: numbers.random_sample([rows, side, side, 3]).astype(np.float32),
        labels: numbers.randint(10, size=rows).astype(np.int32),
    }
    return images, labels, feeds


def _classified(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    logits = _dense(int(x.shape[-1]), 10)(tf.reduce_mean(x, [1, 2]))
    return tf.losses.sparse_softmax_cross_entropy(labels, logits)


def _two_convolutions(width: int) -> Block:
    first, second = _convolution(width, width), _convolution(width, width)
    return lambda x: tf.nn.relu(second(tf.nn.relu(first(x))))


def _encoder(wrap: Wrap, blocks: int = 4, width: int = 16) -> Block:
    layers = [_convolution(3, width), *(wrap(_two_convolutions(width)) for _ in range(blocks))]
    return lambda x: functools.reduce(lambda x, layer: layer(x), layers, x)


def convnet(rows: int, wrap: Wrap) -> Model:
    images, labels, feeds = _images(rows, 64)
    return _classified(_encoder(wrap)(images), labels), feeds


def contrastive(rows: int, wrap: Wrap) -> Model:
    """Each image has to pick its mirror image out of the whole batch."""
    images, _, feeds = _images(rows, 64)
    encoder, project = _encoder(wrap), _dense(16 * 16 * 16, 64)

    def embedded(x: tf.Tensor) -> tf.Tensor:
        pooled = tf.nn.avg_pool(encoder(x - 0.5), [1, 4, 4, 1], [1, 4, 4, 1], "VALID")
        return tf.nn.l2_normalize(project(tf.reshape(pooled, [-1, 16 * 16 * 16])), 1)

    scores = tf.matmul(embedded(images), embedded(images[:, :, ::-1]), transpose_b=True)
    return tf.losses.sparse_softmax_cross_entropy(tf.range(tf.shape(images)[0]), 10 * scores), feeds


def _batch_norm(width: int) -> Block:
    scale, offset = tf.Variable(tf.ones([width])), tf.Variable(tf.zeros([width]))
    return lambda x: tf.nn.fused_batch_norm(x, scale, offset)[0]


def _residual_block(width: int) -> Block:
    first, second = _convolution(width, width), _convolution(width, width)
    norms = _batch_norm(width), _batch_norm(width)
    return lambda x: tf.nn.relu(x + norms[1](second(tf.nn.relu(norms[0](first(x))))))


def resnet(rows: int, wrap: Wrap) -> Model:
    """As deep as ResNet-32 for CIFAR."""
    images, labels, feeds = _images(rows, 32)
    x = images
    for width, stride in [(16, 1), (32, 2), (64, 2)]:
        x = tf.nn.relu(_batch_norm(width)(_convolution(int(x.shape[-1]), width, stride)(x)))
        for _ in range(5):
            x = wrap(_residual_block(width))(x)
    return _classified(x, labels), feeds


class _Lstm(tf.nn.rnn_cell.RNNCell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width, self._gates = width, _dense(2 * width, 4 * width)

    state_size = property(lambda self: (self._width, self._width))
    output_size = property(lambda self: self._width)

    def __call__(self, x: tf.Tensor, state: Any) -> Any:
        i, j, f, o = tf.split(self._gates(tf.concat([x, state[1]], 1)), 4, 1)
        cell = state[0] * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
        output = tf.tanh(cell) * tf.sigmoid(o)
        return output, (cell, output)


def rnn(rows: int, wrap: Wrap, length: int = 128, width: int = 128) -> Model:
    words, mask, feeds = _text(rows, length)
    x = tf.gather(_weights(_WORDS, width, scale=30), words)
    for cell in [_Lstm(width), _Lstm(width)]:
        x = wrap(lambda x, cell=cell: tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0])(x)
    return _masked_mean(x, words, mask), feeds


# Each with its rows, and the share of its memory that it is given.
MODELS: dict[str, tuple[Callable[[int, Wrap], Model], int, float]] = {
    "transformer": (transformer, 96, 1 / 8),
    "convnet": (convnet, 768, 1 / 8),
    "rnn": (rnn, 768, 1 / 8),
    "contrastive": (contrastive, 384, 1 / 8),
    "resnet": (resnet, 512, 1 / 3),
    "long_row": (functools.partial(transformer, length=1536, layers=16), 1, 1 / 4),
}
