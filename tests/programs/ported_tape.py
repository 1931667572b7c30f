"""A script for Horovod that never ends, with the mistake that its argument names."""

import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf

tf.enable_eager_execution()
hvd.init()
numbers = np.random.RandomState(0 if "batches" in sys.argv else hvd.rank())
weights = tf.Variable(tf.random_normal([4, 4]), name="weights")
if "start" not in sys.argv:
    hvd.broadcast_variables([weights], 0)


@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.matmul(x, weights) - 1))
    if "never" not in sys.argv:
        tape = hvd.DistributedGradientTape(tape)
    weights.assign_sub(0.01 * tape.gradient(loss, [weights])[0])


while True:
    step(tf.constant(numbers.normal(size=(8, 4)), tf.float32))
