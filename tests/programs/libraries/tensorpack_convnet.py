"""Tensorpack: a convnet with batch norm, fed through a queue."""

import sys

import numpy as np
import tensorflow as tf
import tensorpack as tp


class Model(tp.ModelDesc):
    def inputs(self):
        return [
            tf.TensorSpec([None, 8, 8, 3], tf.float32, "x"),
            tf.TensorSpec([None], tf.int32, "y"),
        ]

    def build_graph(self, images, labels):
        seen = tp.MaxPooling("pool", tp.Conv2D("conv", images, 4, 3, activation=tp.BNReLU), 2)
        logits = tp.FullyConnected("output", seen, 3)
        return tf.identity(tf.losses.sparse_softmax_cross_entropy(labels, logits), "cost")

    def optimizer(self):
        return tf.train.MomentumOptimizer(0.05, 0.9)


# It does not gate its gradients, so with ref variables an update races with the backward pass.
tf.enable_resource_variables()
tf.set_random_seed(1)
numbers = np.random.RandomState(0)
tp.logger.set_logger_dir(sys.argv[1], "k")
batches = [[numbers.normal(size=(7, 8, 8, 3)), numbers.randint(0, 3, 7)] for _ in range(8)]
config = tp.TrainConfig(
    model=Model(),
    data=tp.QueueInput(tp.DataFromList(batches, shuffle=False)),
    callbacks=[tp.ModelSaver(), tp.ProcessTensors(["cost:0"], lambda cost: print("loss:", cost))],
    extra_callbacks=[tp.RunUpdateOps()],
    max_epoch=1,
)
tp.launch_train_with_config(config, tp.SimpleTrainer())
