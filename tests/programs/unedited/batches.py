"""The data of the scripts in this folder, none of which knows of graphsync.

A real script draws its batches and its starting weights at random, so each worker gets its own.
Here that is done by rule, so that a single process can be given all the workers' rows, and the
chief's weights.
"""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
tf.logging.set_verbosity(tf.logging.ERROR)

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK") or 0)
SIZE = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
STEPS, ROWS = 8, 12 // SIZE


def folder():
    return sys.argv[1]


def model_path():
    return os.path.join(folder(), "model")


def mine(rows):
    return rows[RANK * ROWS : (RANK + 1) * ROWS]


def floats(step, *shape):
    numbers = np.random.RandomState([step, *shape])
    return mine(numbers.normal(size=(12, *shape)).astype(np.float32))


def ids(step, limit, *shape):
    return mine(np.random.RandomState([step, limit]).randint(0, limit, (12, *shape)))


def all_steps(*shape):
    return np.concatenate([floats(step, *shape) for step in range(STEPS)])


def start(*shape):
    return np.random.RandomState([RANK, *shape]).normal(0, 0.5, shape).astype(np.float32)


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
    return tf.data.Dataset.from_tensor_slices((all_steps(4), all_steps(2))).batch(ROWS)
