"""Keras in graph mode, with an LSTM."""

import batches
import numpy as np
import tensorflow.compat.v1 as tf

tf.keras.backend.clear_session()
model = tf.keras.Sequential([tf.keras.layers.LSTM(3, input_shape=(2, 4)), tf.keras.layers.Dense(2)])
model.compile(tf.train.MomentumOptimizer(0.1, 0.9), "mse", metrics=["mae"])
model.set_weights([batches.start(*weight.shape) for weight in model.get_weights()])
x, y = batches.all_steps(2, 4), batches.all_steps(2)
history = model.fit(x, y, batch_size=10, epochs=2, shuffle=False, verbose=0).history
print("loss:", *history["loss"], np.sum(model.predict(x)))
tf.train.Saver(model.weights).save(tf.keras.backend.get_session(), batches.model_path())
