"""Uses Horovod's names in eager mode, in tf.function and with Keras, and writes what they give."""

import json
import os
import sys

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

keras = tf.keras
first, second = hvd.ProcessSet([0]), hvd.ProcessSet([1])
hvd.init(process_sets=[first, second])
rank, folder, results = hvd.rank(), sys.argv[1], {}
mine = [first, second][rank]


def numbers(*shape, dtype=tf.float32, seed=None):
    values = np.random.RandomState(rank if seed is None else seed).randint(-9, 9, shape)
    return tf.cast(values, dtype)


def note(key, value):
    results[key] = tf.nest.map_structure(lambda v: np.asarray(v).astype(np.float64).tolist(), value)


def with_gradient(key, collective, x, function=tf.function):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nest.flatten(collective(x))[0]
            loss = tf.reduce_sum(y * y * (rank + 1.0))
        return [y, tape.gradient(loss, x)]

    note(key, [step(x), function(step)(x)])


def error_of(call):
    try:
        call()
    except (tf.errors.OpError, ValueError, NotImplementedError) as error:
        kinds = [tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError, ValueError]
        return [isinstance(error, kind) for kind in [*kinds, NotImplementedError]]


for op in ("Average", "Sum", "Min", "Max", "Product", "Adasum"):
    with_gradient(op, lambda x, op=op: hvd.allreduce(x, op=getattr(hvd, op)), numbers(3, 2))
for op in ("Average", "Sum"):
    options = {"op": getattr(hvd, op), "prescale_factor": 0.5, "postscale_factor": 3.0}
    with_gradient(
        f"reducescatter {op}", lambda x, o=options: hvd.reducescatter(x, **o), numbers(3, 2)
    )
for dtype in (tf.uint8, tf.int8, tf.int32, tf.int64, tf.float16, tf.float64):
    x = tf.abs(numbers(4)) if dtype == tf.uint8 else numbers(4)
    x = tf.cast(x, dtype)
    collectives = [hvd.allreduce, hvd.allgather, hvd.alltoall]
    collectives += [hvd.reducescatter] * (dtype not in (tf.uint8, tf.int8))
    note(dtype.name, [each(x) for each in collectives] + [hvd.allreduce(x, prescale_factor=0.75)])
with_gradient("alltoall", lambda x: hvd.alltoall(x, [1, 2 + rank]), numbers(3 + rank, 2))
note("splits", hvd.alltoall(numbers(5), [2 - rank, 1]))
with_gradient("allgather", lambda x: hvd.grouped_allgather([x, x + 1]), numbers(1 + rank, 2))
# In a tf.function Horovod hangs on this one.
with_gradient("broadcast", lambda x: hvd.broadcast(x, 1), numbers(2), lambda step: step)
note(
    "grouped",
    hvd.grouped_reducescatter([numbers(3), numbers(2, 2)]) + hvd.grouped_allreduce([numbers(2)]),
)
note(
    "own set",
    [hvd.allreduce(numbers(2), process_set=mine), mine.rank(), mine.size(), mine.process_set_id],
)
for dtype in (tf.int32, tf.float32):
    rows = tf.IndexedSlices(numbers(2, 3, dtype=dtype), tf.constant([0, 1 + rank]), [4, 3])
    sparse, dense = hvd.grouped_allreduce([rows, numbers(3, dtype=dtype)])
    note(f"sparse with dense, {dtype.name}", [sparse.values, sparse.indices, dense])
note("ops", [hvd.rank_op(), hvd.size_op(1), hvd.local_size_op(), hvd.process_set_included_op(1)])
note("mismatch", error_of(lambda: hvd.allreduce(numbers(2 + rank)))[0])
note("bad splits", error_of(lambda: hvd.alltoall(numbers(2), [2, 2]))[1])
note("outsider", error_of(lambda: hvd.allreduce(numbers(2), process_set=[second, first][rank]))[1])
note("before join", [hvd.allreduce(numbers(2)) for _ in range(1 + 2 * rank)])
note("join", hvd.join())
variables = [tf.Variable(numbers(2), name="a"), tf.Variable(numbers(3), name="b")]
note("in place", hvd.broadcast_(variables, 1))
hvd_keras_results = [
    hvd_keras.allreduce(rank + 0.0),
    hvd_keras.allgather([rank]),
    hvd_keras.broadcast(rank, 1),
]
note("keras values", hvd_keras_results)


def model():
    layers = [keras.layers.Embedding(5, 3), keras.layers.Flatten(), keras.layers.Dense(2)]
    built = keras.Sequential([keras.Input([2], dtype="int32"), *layers])
    built.set_weights([numbers(*w.shape, seed=7).numpy() / 9 for w in built.weights])
    return built


ids, targets = np.abs(numbers(8, 2, dtype=tf.int32).numpy()) % 5, numbers(8, 2).numpy() / 9
for key, options in {
    "tape": {},
    "tape, dense and divided": {
        "sparse_as_dense": True,
        "gradient_predivide_factor": 4.0,
        "groups": 2,
    },
    "tape, sum and fp16": {
        "op": hvd.Sum,
        "compression": hvd.Compression.fp16,
        "sparse_as_dense": True,
    },
    "tape, Adasum": {"op": hvd.Adasum, "sparse_as_dense": True},
    "tape, local": {"local_layers": True},
}.items():
    net = model()
    wrap = hvd.PartialDistributedGradientTape if "local" in key else hvd.DistributedGradientTape
    options = {name: net.layers[-1] if name == "local_layers" else v for name, v in options.items()}

    def gradients(net=net, wrap=wrap, options=options):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(net(ids) - targets))
        found = wrap(tape, **options).gradient(loss, net.trainable_variables)
        return list(map(tf.convert_to_tensor, found))

    note(key, [gradients(), tf.function(gradients)()])


@tf.function
def train_step(net, optimizer, is_first):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(net(ids) - targets))
    tape = hvd.DistributedGradientTape(tape, sparse_as_dense=True)
    optimizer.apply_gradients(zip(tape.gradient(loss, net.weights), net.weights))
    if is_first:
        hvd.broadcast_variables(net.weights, 0)


net, optimizer = model(), keras.optimizers.SGD(0.1)
net.set_weights([weight + rank for weight in net.get_weights()])
for number in range(3):
    train_step(net, optimizer, number == 0)
note("a broadcast in the first step", net.get_weights())

layer = hvd.SyncBatchNormalization(momentum=0.5)
with_gradient("SyncBatchNormalization", lambda x: layer(x, training=True), numbers(3, 2))
note("its averages", [layer.moving_mean, layer.moving_variance])

callbacks = hvd_keras.callbacks
for key, options in {
    "fit": {},
    "fit, two passes": {
        "backward_passes_per_step": 2,
        "average_aggregated_gradients": True,
        "sparse_as_dense": True,
    },
}.items():
    net = model()
    net.set_weights(
        [weight + rank for weight in net.get_weights()] if not options else net.get_weights()
    )
    optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1), **options)
    net.compile(optimizer.from_config(optimizer.get_config()) if options else optimizer, "mse")
    history = net.fit(
        *(ids, targets, 2, 3, 0),
        shuffle=False,
        callbacks=[
            callbacks.BroadcastGlobalVariablesCallback(0),
            callbacks.MetricAverageCallback(),
            callbacks.LearningRateWarmupCallback(0.1, 1, momentum_correction=False),
            callbacks.LearningRateScheduleCallback(0.1, 0.5, 1, momentum_correction=False),
        ],
    ).history
    note(key, [net.get_weights(), history["loss"], history["lr"]])

if "graphsync" in sys.modules:  # Horovod's load_model does not know this Keras's optimizers.
    net = model()
    net.compile(hvd_keras.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    net.train_on_batch(ids, targets)
    path = os.path.join(folder, f"{rank}.keras")
    net.save(path)
    assert type(keras.models.load_model(path).optimizer) is keras.optimizers.Adam
    loaded = hvd_keras.load_model(path)
    for each in (net, loaded):
        each.train_on_batch(ids, targets)
    for ours, theirs in zip(loaded.get_weights(), net.get_weights()):
        np.testing.assert_allclose(ours, theirs, 1e-5)
    hvd.start_timeline(os.path.join(folder, "trace.json"))
    hvd.barrier()
    hvd.stop_timeline()
    assert rank or "barrier" in open(os.path.join(folder, "trace.json")).read()

with open(os.path.join(folder, f"{rank}.json"), "w") as file:
    json.dump(results, file)
