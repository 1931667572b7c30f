"""Keras and eager code through the stand-in for Horovod, against one process on all the rows."""

import os
import subprocess
import sys

import horovod.tensorflow as core
import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

import graphsync as gs

hvd.init()
keras, rank, folder = tf.keras, hvd.rank(), sys.argv[1]
numbers = np.random.RandomState(0)
X, Y = (numbers.randn(2, 8, width).astype(np.float32) / 4 for width in (3, 1))
ALL, OWN = (np.concatenate(X), np.concatenate(Y)), (X[rank], Y[rank])


def model_with(*layers, start=1.0):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(start))
    last = keras.layers.Activation("linear", dtype="float32")
    return keras.Sequential([keras.Input((3,)), *layers, dense, last])


def fit(model, rows=OWN, broadcasts=True):
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)] * broadcasts
    model.fit(*rows, batch_size=16, epochs=4, verbose=0, callbacks=callbacks)
    return model


def compiled(model, optimizer):
    model.compile(optimizer, "mse")
    return model


def assert_alike(ours, alone, tolerance=1e-5):
    for pair in zip(ours.get_weights(), alone.get_weights()):
        np.testing.assert_allclose(*pair, atol=tolerance)


# `compile` puts a loss scaler round the optimizer.
keras.mixed_precision.set_global_policy("mixed_float16")
ours = fit(compiled(model_with(), hvd.DistributedOptimizer(keras.optimizers.SGD(0.5))))
assert "LossScale" in type(ours.optimizer).__name__
assert_alike(ours, fit(compiled(model_with(), keras.optimizers.SGD(0.5)), ALL, False), 2e-3)
before = ours.get_weights()[0]
ours.train_on_batch(X[rank] * [1, np.nan][rank], Y[rank])
np.testing.assert_array_equal(ours.get_weights()[0], before)
keras.mixed_precision.set_global_policy("float32")


# An optimizer that has been loaded keeps its step count and its momentum.
def momentum():
    return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7), 0.9)


path = os.path.join(folder, f"{rank}.keras")
alone = fit(compiled(model_with(), momentum()), ALL, False)
alone.save(path)
ours = keras.models.load_model(path)
assert_alike(fit(compiled(ours, hvd.DistributedOptimizer(ours.optimizer))), fit(alone, ALL, False))

# The chief alone loads.
fresh = compiled(model_with(start=5.0), hvd.DistributedOptimizer(momentum()))
ours = fit(fresh if rank else hvd.load_model(path))
assert int(ours.optimizer.iterations.numpy()) == 8
gs.assert_in_sync(None, ours.weights)

# Synchronised batch norm is exported by the chief alone, and served without graphsync.
sgd = hvd.DistributedOptimizer(keras.optimizers.SGD(0.05))
ours = fit(compiled(model_with(core.SyncBatchNormalization(momentum=0.5)), sgd))
alone = model_with(keras.layers.BatchNormalization(momentum=0.5))
assert_alike(ours, fit(compiled(alone, keras.optimizers.SGD(0.05)), ALL, False), 1e-4)
if rank == 0:
    path = os.path.join(folder, "export")
    ours.export(path) if hasattr(keras, "ops") else ours.save(path)
    serve = (
        "import sys, tensorflow as tf; model = tf.saved_model.load(sys.argv[1]);"
        "(y,) = model.signatures['serving_default'](tf.ones((1, 3))).values();"
        "print(float(y[0, 0]))"
    )
    served = subprocess.check_output([sys.executable, "-c", serve, path], timeout=100).split()[-1]
    np.testing.assert_allclose(float(served), alone(np.ones((1, 3), np.float32)), atol=1e-4)

# A sum that has been clipped since is not summed again.
w = tf.Variable(0.0)
with tf.GradientTape() as tape:
    loss = w * (rank + 1.0)
gradients = core.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [w])
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 100.0)[0], [w]))
np.testing.assert_allclose(w.numpy(), -3, 1e-6)

# This ends the job, and so comes last.
try:
    sgd = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    fit(compiled(model_with(start=float(rank)), sgd), broadcasts=False)
except tf.errors.OpError as error:
    print("stopped:", error, flush=True)
