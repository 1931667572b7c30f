"""Reduces and broadcasts more than 2 GiB."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs

tf.disable_v2_behavior()
gs.init(backend=sys.argv[1])
count = 2**29 + 5
value = tf.placeholder(tf.float32, [])
total = gs.allreduce(tf.fill([count], value), "sum")
with gs.Session() as sess:
    assert sess.run([tf.reduce_min(total), tf.reduce_max(total)], {value: gs.rank() + 1}) == [3, 3]
copy = gs.broadcast(np.broadcast_to(np.uint8(gs.rank() + 7), [4 * count]))
assert copy.size == 4 * count and copy.min() == copy.max() == 7
