"""Trains an MNIST classifier. It is written for one process, and does not import graphsync.

python examples/single_process.py
graphsync run -n 2 --auto examples/single_process.py
"""

import argparse
import os
import time

import mnist_data
import numpy as np
import tensorflow.compat.v1 as tf

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--batch_size", type=int, default=256)
parser.add_argument("--checkpoint_dir", help="where to save the model at the end")
args = parser.parse_args()

tf.disable_v2_behavior()
tf.set_random_seed(1)
numbers = np.random.RandomState(1)
training, test = mnist_data.load(mnist_data.SAMPLE_DIR)

images, labels = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int32, [None])
hidden = tf.reshape(images / 255, [-1, 28, 28, 1])
for layer, shape in enumerate([[5, 5, 1, 32], [5, 5, 32, 64]]):
    hidden = tf.tanh(tf.nn.conv2d(hidden, tf.get_variable(f"conv{layer}", shape), 2, "SAME"))
logits = tf.matmul(tf.reshape(hidden, [-1, 7 * 7 * 64]), tf.get_variable("output", [3136, 10]))
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
accuracy = tf.reduce_mean(tf.cast(tf.nn.in_top_k(logits, labels, 1), tf.float32))
train_op = tf.train.MomentumOptimizer(0.02, 0.9).minimize(loss)

# Like many old scripts it uses one core, as it would use one GPU.
one_core = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
with tf.Session(config=one_core) as sess:
    sess.run(tf.global_variables_initializer())
    began = time.perf_counter()
    for _ in range(args.steps):
        rows = numbers.randint(0, len(training.labels), args.batch_size)
        sess.run(train_op, {images: training.images[rows], labels: training.labels[rows]})
    print(f"trained in {time.perf_counter() - began:.0f} s")
    if args.checkpoint_dir:
        tf.train.Saver().save(sess, os.path.join(args.checkpoint_dir, "model"))
    found = sess.run([loss, accuracy], {images: test.images, labels: test.labels})
    print("test loss: {:.4f}, accuracy: {:.4f}".format(*found))
