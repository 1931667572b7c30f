"""Times the same calls of Horovod's API under Horovod and under graphsync's stand-in."""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
from typing import Any, Callable

import allreduce
import common
import teams
import tensorflow as tf

from graphsync.cluster.mpirun import find_mpirun

Step = Callable[[], Any]


def collective(name: str, count: int, hvd: Any, _: Any) -> Step:
    values = tf.Variable(tf.random.uniform([count]))
    call = getattr(hvd, name, tf.identity)
    return tf.function(lambda: call(values * 2)).get_concrete_function()


def _mnist() -> tuple[Any, tf.Tensor, tf.Tensor]:
    """The network of examples/train.py, on 64 images a rank."""
    dense = tf.keras.layers.Dense
    layers = [tf.keras.Input([784]), dense(512, "relu"), dense(512, "relu"), dense(10, "softmax")]
    labels = tf.random.uniform([64], 0, 10, tf.int32)
    return tf.keras.Sequential(layers), tf.random.uniform([64, 784]), labels


def tape_step(hvd: Any, _: Any) -> Step:
    (model, images, labels), optimizer = _mnist(), tf.keras.optimizers.SGD(0.001)

    @tf.function
    def step() -> None:
        with tf.GradientTape() as tape:
            losses = tf.keras.losses.sparse_categorical_crossentropy(labels, model(images))
            loss = tf.reduce_mean(losses)
        tape = hvd.DistributedGradientTape(tape) if hvd else tape
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))

    return step


def keras_step(_: Any, hvd_keras: Any) -> Step:
    """What `fit` runs for each batch."""
    (model, images, labels), optimizer = _mnist(), tf.keras.optimizers.SGD(0.001)
    optimizer = hvd_keras.DistributedOptimizer(optimizer) if hvd_keras else optimizer
    model.compile(optimizer, "sparse_categorical_crossentropy")
    batches = iter(tf.data.Dataset.from_tensors((images, labels)).repeat())
    return functools.partial(model.make_train_function(), batches)


WORKLOADS = {
    **{
        f"{name}, {label}": functools.partial(collective, name, count)
        for name in ("reducescatter", "alltoall")
        for label, count in [("4 kB", 1 << 10), ("4 MB", 1 << 20)]
    },
    "tape step": tape_step,
    "Keras step": keras_step,
}


def compete(name: str, address: str) -> None:
    import contenders

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    package = "horovod.tensorflow" if name.startswith("Horovod") else "graphsync.horovod"
    with contenders.ALL[name]() as contender:
        modules = [importlib.import_module(package + suffix) for suffix in ("", ".keras")]
        step: Any = None

        def answer(request: str | float) -> float | None:
            nonlocal step
            with contender.turn():
                if not isinstance(request, str):
                    return common.median_ms(step, request, contenders.WORLD)
                step = WORKLOADS[request](*(modules if contender.averages else [None, None]))
                step()
                return None

        teams.serve(address, answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    allreduce.add_arguments(parser, "graphsync;Horovod", list(WORKLOADS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return compete(*args.as_rank)
    common.print_machine()
    launcher = [*find_mpirun().command(args.ranks), sys.executable]
    samples = allreduce.compare(args, launcher, args.ranks, __file__, CUDA_VISIBLE_DEVICES="")
    allreduce.summarize(f"{args.ranks} ranks, ms a step", samples)


if __name__ == "__main__":
    main()
