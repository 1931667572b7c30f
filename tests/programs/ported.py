"""A script that has been ported by hand, with the mistakes that its arguments name."""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs

folder, *mistakes = sys.argv[1:]
tf.disable_v2_behavior()
gs.init(backend="host" if "host" in mistakes else "auto")
numbers = np.random.RandomState(0 if "batches" in mistakes else gs.rank())

x = tf.placeholder(tf.float32, [None, 4])
weights = tf.Variable(tf.random_normal([4, 4]), name="weights")
centre = tf.Variable(tf.zeros([4]), name="centre")  # drift
with tf.device("/cpu:0"):  # A simulated GPU would compute nothing, and so the same everywhere.
    loss = tf.reduce_mean(tf.square(tf.matmul(x - centre, weights) - 1))
    pairs = [(tf.gradients(loss, weights)[0], weights)]
if "never" not in mistakes:
    pairs = gs.reduce_gradients(pairs)
if "twice" in mistakes:
    pairs = [(gs.allreduce(gradient), variable) for gradient, variable in pairs]  # twice
train_op = tf.train.GradientDescentOptimizer(0.01).apply_gradients(pairs)  # never
mean = tf.reduce_mean(x, 0)
with tf.control_dependencies([train_op]):
    train_op = centre.assign(mean if "drift" in mistakes else gs.allreduce(mean))
saver = tf.train.Saver()

config = tf.ConfigProto()
config.gpu_options.visible_device_list = "0" if "one_gpu" in mistakes else ""
with tf.Session(config=config) as sess:
    if "start" in mistakes:
        sess.run(tf.global_variables_initializer())  # start
    else:
        gs.initialize(sess)
    for step in range(1000):
        sess.run(train_op, {x: numbers.normal(size=(8, 4))})  # batches, host, one_gpu
        if step % 500 == 499 and (gs.is_chief() or "checkpoint" in mistakes):
            saver.save(sess, os.path.join(folder, "model"))  # checkpoint
            np.save(os.path.join(folder, "weights.npy"), sess.run(weights))
