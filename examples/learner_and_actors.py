"""One learner trains a Keras model, and the actors follow its weights without training.

mpirun -n 3 python examples/learner_and_actors.py
"""

import tensorflow as tf

import graphsync as gs

UPDATES = 30

tf.compat.v1.enable_eager_execution()
gs.init(servers=True)
model = tf.keras.Sequential([tf.keras.layers.Dense(1, use_bias=False)])
one = tf.ones([1, 1])
model(one)  # Makes the weights.
channel = gs.WeightChannel("policy", model.weights)

if gs.is_chief():
    optimizer = tf.keras.optimizers.SGD(0.25)
    for _ in range(UPDATES):
        with tf.GradientTape() as tape:
            loss = tf.square(model(one) - 3)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
        channel.publish()
else:
    version = 0
    while version < UPDATES:
        version = channel.pull(min_version=version + 1)  # A plain pull() never waits.
        action = model(one).numpy().item()
    print(f"actor {gs.rank()} at version {version} predicts {action:.2f}\n", end="")
