"""The data of the scripts in this folder, none of which knows of graphsync."""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
tf.logging.set_verbosity(tf.logging.ERROR)

STEPS, ROWS = 8, 7


def folder():
    return sys.argv[1]


def model_path():
    return os.path.join(folder(), "model")


def floats(step, *shape):
    numbers = np.random.RandomState([step, *shape])
    return numbers.normal(size=(ROWS, *shape)).astype(np.float32)


def ids(step, limit, *shape):
    return np.random.RandomState([step, limit]).randint(0, limit, (ROWS, *shape))


def all_steps(*shape):
    return np.concatenate([floats(step, *shape) for step in range(STEPS)])


def start(*shape):
    return np.random.RandomState(shape).normal(0, 0.5, shape).astype(np.float32)


def variable(name, *shape):
    return tf.get_variable(name, shape, initializer=tf.constant_initializer(start(*shape)))


def network(x):
    hidden = tf.tanh(tf.matmul(x, variable("w1", 4, 5)) + variable("b1", 5))
    return tf.matmul(hidden, variable("w2", 5, 2))


def error(x, y):
    return tf.reduce_mean(tf.square(network(x) - y))


def placeholders():
    return tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 2])


def dataset():
    """Its last batch is short."""
    return tf.data.Dataset.from_tensor_slices((all_steps(4)[3:], all_steps(2)[3:])).batch(ROWS)
