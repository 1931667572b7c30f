"""A Horovod script that knows nothing of graphsync. It writes what it has computed, as JSON."""

import json
import sys

import mpi4py

mpi4py.rc.initialize = False

import horovod  # noqa: E402
import horovod.tensorflow as hvd  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402
from horovod.tensorflow.compression import Compression  # noqa: E402
from horovod.tensorflow.mpi_ops import _allreduce  # noqa: E402

tf.disable_v2_behavior()
was_initialized = hvd.is_initialized()
hvd.init()
from mpi4py import MPI  # noqa: E402

r = hvd.rank()
CONFIG = tf.ConfigProto(inter_op_parallelism_threads=1)
results = {
    "version": [int(part) for part in horovod.__version__.split(".")],
    "places": [
        r,
        hvd.size(),
        hvd.local_rank(),
        hvd.local_size(),
        hvd.cross_rank(),
        hvd.cross_size(),
    ],
    "probes": [
        was_initialized,
        hvd.is_initialized(),
        hvd.mpi_enabled(),
        hvd.mpi_threads_supported(),
        hvd.mpi_built(),
        hvd.gloo_enabled(),
        hvd.nccl_built(),
        hvd.is_homogeneous(),
    ],
    "mpi4py": MPI.COMM_WORLD.allreduce(r + 1),
}

x, n = tf.constant([1.5, -2.25]) * (r + 1), tf.constant([3, -3, 8]) + r
rows = tf.ones([r + 1, 2]) * r
slices = tf.IndexedSlices(rows + 1, tf.range(r + 1), tf.constant([4, 2]))
sparse = hvd.allreduce(slices)
fresh = tf.identity  # Horovod names an op after its input, and a name must not repeat.
ops = {
    "default": hvd.allreduce(fresh(x)),
    "average=False": hvd.allreduce(fresh(x), average=False),
    "ops": [hvd.allreduce(fresh(x), op=op) for op in (hvd.Average, hvd.Sum, hvd.Min, hvd.Max)],
    "integers": [
        hvd.allreduce(fresh(n)),
        hvd.allreduce(fresh(n), average=False),
        hvd.allreduce(tf.cast(n, tf.int64)),
    ],
    "scaled": hvd.allreduce(fresh(x), op=hvd.Sum, prescale_factor=0.5, postscale_factor=3.0),
    "fp16": hvd.allreduce(x + 2.0**-14, compression=Compression.fp16),
    "array": hvd.allreduce(np.float32([r, 1]), name="array"),
    "_allreduce": _allreduce(fresh(x)),
    "grouped": hvd.grouped_allreduce([x, x * x], op=hvd.Sum),
    "sparse": [sparse.indices, sparse.values[:, 0]],
    "allgather": hvd.allgather(fresh(rows)),
    "broadcast": hvd.broadcast(fresh(x), 1),
    "hundreds": tf.add_n([hvd.allreduce(x * i) for i in range(200)]),
    "gradients": [
        tf.gradients(y * (r + 2), source)[0]
        for y, source in [
            (hvd.allreduce(x), x),
            (_allreduce(fresh(x)), x),
            (hvd.allgather(rows), rows),
            (hvd.broadcast(x, 1), x),
        ]
    ],
}
with tf.Session(config=CONFIG) as sess:
    results.update(sess.run(ops))
    results["built late"] = sess.run(hvd.allreduce(x * 5, name="late"))
    results["objects"] = [
        hvd.broadcast_object({"r": r}, 1, sess),
        hvd.allgather_object((r, "a"), sess),
    ]


def model(**options):
    table = tf.get_variable("table", initializer=np.float32([[1, 2], [3, 4], [5, 6]]) + r)
    w = tf.get_variable("w", initializer=[0.5, -0.5])
    loss = tf.reduce_sum(tf.square(tf.gather(table, [r, 2]) * w - r))
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.01, 0.5), **options)
    return loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())


for name, options in {
    "plain": {},
    "sum": {"op": hvd.Sum, "sparse_as_dense": True},
    "predivided": {"gradient_predivide_factor": 4.0, "sparse_as_dense": True},
    "three passes": {"backward_passes_per_step": 3, "sparse_as_dense": True},
    "two averaged passes": {
        "backward_passes_per_step": 2,
        "sparse_as_dense": True,
        "average_aggregated_gradients": True,
    },
}.items():
    with tf.Graph().as_default():
        _, train = model(**options)
        fetches = {v.op.name: v for v in tf.global_variables()}
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        with tf.train.MonitoredTrainingSession(hooks=hooks, config=CONFIG) as sess:
            for _ in range(7):
                sess.run(train)
            results["optimizer, " + name] = sess.run(fetches)
    if r == 0:
        with tf.Graph().as_default():
            model()  # As for an export. It is never run, and must not upset the next graph.

with tf.Graph().as_default(), tf.Session() as sess:
    first, second = tf.Variable(r), tf.Variable(10.0 * r)
    sess.run(tf.global_variables_initializer())
    sess.run(hvd.broadcast_variables([second], 1))
    sess.run(hvd.broadcast_global_variables(0))
    results["variables"] = sess.run([first, second])

if hasattr(tf, "estimator"):

    def model_fn(features, mode):
        loss, train = model()
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    estimator = tf.estimator.Estimator(model_fn, f"{sys.argv[1]}/model{r}")
    for _ in range(2):
        estimator.train(lambda: tf.constant(0), [hvd.BroadcastGlobalVariablesHook(0)], steps=3)
    results["estimator"] = estimator.get_variable_value("w")

hvd.shutdown()
with open(f"{sys.argv[1]}/{r}.json", "w") as file:
    json.dump(results, file, default=lambda value: value.tolist(), sort_keys=True)
