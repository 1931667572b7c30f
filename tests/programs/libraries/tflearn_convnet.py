"""TFLearn: a convnet with batch norm and dropout."""

import os
import sys

import numpy as np
import tensorflow as tf
import tflearn

np.random.seed(0)
tf.set_random_seed(1)
net = tflearn.conv_2d(
    tflearn.input_data([None, 8, 8, 3]), 4, 3, activation="relu", regularizer="L2"
)
net = tflearn.dropout(tflearn.max_pool_2d(tflearn.batch_normalization(net), 2), 0.8)
net = tflearn.regression(tflearn.fully_connected(net, 3, "softmax"), optimizer="momentum")
model = tflearn.DNN(net, tensorboard_dir=os.path.join(sys.argv[1], "logs"))
images, labels = np.random.normal(size=(40, 8, 8, 3)), np.eye(3)[np.random.randint(0, 3, 40)]
for _ in range(3):  # The loss that it prints is an average whose update races with the fetch.
    model.fit(images, labels, 1, batch_size=10, shuffle=False, run_id="run")
    print("\nloss:", -np.sum(labels * np.log(model.predict(images))))
model.save(os.path.join(sys.argv[1], "model"))
