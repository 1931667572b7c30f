"""A single-process script that trains, and then does what its argument says."""

import os
import signal
import subprocess
import sys
import time

assert "tensorflow" not in sys.modules  # So the variables that it sets for TensorFlow count.

if sys.argv[1] == "alone":
    import graphsync as gs

    gs.init()
if sys.argv[1] == "settings":
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402

action = sys.argv[1]
tf.disable_v2_behavior()
x = tf.placeholder(tf.float32, [None, 4])
hidden = tf.nn.dropout(tf.tanh(x @ tf.Variable(tf.ones([4, 4]) / 9)), rate=0.1)  # The faulty line.
loss = tf.reduce_mean(tf.square(tf.linalg.qr(hidden)[1] if action == "alone" else hidden))
total = tf.reduce_mean(hidden) + tf.stop_gradient(loss)
train_op = tf.train.GradientDescentOptimizer(0.1).minimize(total)
if action == "settings":
    tf.config.optimizer.set_jit(True)
    tf.train.experimental.enable_mixed_precision_graph_rewrite(tf.train.AdamOptimizer())
    if hasattr(tf.config.experimental, "enable_op_determinism"):
        tf.set_random_seed(1)
        tf.config.experimental.enable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(False)
sess = tf.Session()
sess.run(tf.global_variables_initializer())

if action == "faulty":
    from graphsync.partition import rules

    right = rules.RULES["MatMul"]
    rules.RULES["MatMul"] = lambda op: right(op)._replace(reduction="max")


def train(steps):
    for _ in range(steps):
        sess.run([train_op, loss], {x: np.random.normal(size=(8, 4))})  # The step.


train(10)
if action == "alone":
    from mpi4py import MPI

    child = "import os; print('child:', [n for n in os.environ if 'RANK' in n])"
    subprocess.run([sys.executable, "-c", child], check=True)
    if not os.fork():
        sys.exit(0)
    os.wait()
    print("read:", input(), gs.rank(), gs.size(), MPI.COMM_WORLD.allreduce(1))
    try:
        import horovod  # noqa: F401
    except ImportError as error:
        print("import:", error)
    sys.exit(3)
if action == "interrupted":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print("training", flush=True)
        train(10**9)
    except KeyboardInterrupt:
        time.sleep(1.5)
        train(3)
        print("saved")
tf.train.Saver().save(sess, sys.argv[2])
