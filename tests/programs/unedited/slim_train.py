"""slim.learning.train."""

import batches
import tensorflow.compat.v1 as tf

try:
    from tensorflow.contrib import slim
except ImportError:
    import tf_slim as slim

loss = batches.error(*tf.data.make_one_shot_iterator(batches.dataset().repeat()).get_next())
optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
train_op = slim.learning.create_train_op(loss, optimizer)
slim.learning.train(train_op, batches.folder(), number_of_steps=batches.STEPS)
