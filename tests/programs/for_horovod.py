"""The shortest script for Horovod that trains in a monitored session."""

import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
hvd.init()
w = tf.Variable(float(hvd.rank()))
optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.25))
train_op = optimizer.minimize(tf.square(w - hvd.rank()))

with tf.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(0)]) as sess:
    for _ in range(30):
        sess.run(train_op)
    assert abs(sess.run(w) - (hvd.size() - 1) / 2) < 1e-4
