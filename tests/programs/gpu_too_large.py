"""A script whose step, or whose variables, do not fit on a simulated card of 512 MB."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
way = sys.argv[1]
if "graphsync.auto.differences" in sys.modules:  # The mock cards do no arithmetic.
    sys.modules["graphsync.auto.differences"].difference = lambda *_, **__: None
    if way == "underestimated":
        fitter = sys.modules["graphsync.auto.fitting"].Fitter
        estimate = fitter.whole_bytes
        fitter.whole_bytes = lambda *given: estimate(*given) / 3
rows, width = (4096, 2048) if way == "variables" else (16384, 256)
x = hidden = tf.placeholder(tf.float32, [None, width])
for _ in range(6 if way == "variables" else 40):
    hidden = tf.nn.relu(tf.matmul(hidden, tf.Variable(tf.zeros([width, width]))))
step = tf.train.AdamOptimizer().minimize(tf.nn.l2_loss(hidden))
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for _ in range(2):
        sess.run(step, {x: np.ones([rows, width], np.float32)})
print("trained")
