"""Keras 2.2: convolutions, batch norm, dropout, an embedding and an LSTM."""

import os
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

# It does not gate its gradients, so with ref variables an update races with the backward pass.
tf.enable_resource_variables()
np.random.seed(0)
images, words = layers.Input((8, 8, 3)), layers.Input((5,))
seen = layers.BatchNormalization()(layers.Conv2D(4, 3, activation="relu")(images))
seen = layers.Dropout(0.2)(layers.Flatten()(layers.MaxPool2D()(seen)))
read = layers.LSTM(4)(layers.Embedding(20, 4)(words))
model = keras.Model(
    [images, words], layers.Dense(3, activation="softmax")(layers.concatenate([seen, read]))
)
model.compile(keras.optimizers.SGD(0.05, 0.9), "sparse_categorical_crossentropy", ["accuracy"])
data = [np.random.normal(size=(45, 8, 8, 3)), np.random.randint(0, 20, (45, 5))]
show = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: print("loss:", logs["loss"]))
model.fit(data, np.random.randint(0, 3, 45), 10, 2, verbose=0, callbacks=[show])
tf.train.Saver(model.weights).save(keras.backend.get_session(), os.path.join(sys.argv[1], "model"))
keras.backend.clear_session()
