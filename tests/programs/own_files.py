"""A script that reads back what it writes while it trains."""

import os
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
log, new, gone = (Path(sys.argv[1], name) for name in ("log", "new", "gone"))
x, w = tf.placeholder(tf.float32, [None]), tf.Variable(0.0)
train_op = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.square(w - x)))
with tf.Session() as sess:
    sess.run(w.initializer)
    for step in range(4):
        sess.run(train_op, {x: np.random.rand(4)})
        with open(log, "r+") as file:
            assert file.read() == "start" + "+" * step
            file.write("+")
        with open(f"{new}.tmp", "w") as file:
            file.write(str(step))
        os.replace(f"{new}.tmp", new)
        assert new.read_text() == tf.io.gfile.GFile(str(new)).read() == str(step)
        assert os.path.exists(new) and not os.path.exists(f"{new}.tmp")
        assert os.path.exists(gone) == (step == 0)
        step or os.remove(gone)
print("it has seen its own writes")
