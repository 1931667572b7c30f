"""MNIST on a ps cluster from TF_CONFIG. Start it once for each task; all end by themselves.

export TF_CONFIG='{"task": {"type": "ps", "index": 0},
  "cluster": {"worker": ["localhost:2222"], "ps": ["localhost:2223", "localhost:2224"]}}'
python examples/tf_config_mnist.py
"""

import mnist_data
import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs

tf.disable_v2_behavior()
gs.init()  # A ps serves in here, and exits when the workers are done.
training, test = mnist_data.load(mnist_data.SAMPLE_DIR)

with tf.device(gs.replica_device_setter()):
    images, labels = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int32, [None])
    weights = tf.get_variable("weights", [784, 10], partitioner=tf.fixed_size_partitioner(2))
    logits = tf.matmul(images / 255, weights) + tf.get_variable("biases", [10])
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    train_op = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.3)).minimize(loss)

with gs.Session() as sess:
    gs.initialize(sess)
    for _ in range(300):
        rows = np.random.randint(len(training.labels), size=100)
        sess.run(train_op, {images: training.images[rows], labels: training.labels[rows]})
    if gs.is_chief():
        print(gs.describe_placement())
        guesses = sess.run(logits, {images: test.images}).argmax(axis=1)
        print(f"test accuracy: {np.mean(guesses == test.labels):.4f}")
