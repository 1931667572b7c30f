"""Trains an MNIST classifier, written as plain TensorFlow 1 code, on any number of processes.

python examples/train.py
mpirun -n 4 python examples/train.py --checkpoint_dir=/tmp/mnist
mpirun -n 4 python examples/train.py --num_ps=1 --async
"""

from __future__ import annotations

import sys
import time

import mnist_data
import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import graphsync as gs

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", str(mnist_data.SAMPLE_DIR), "Holds IDX files or mnist.npz.")
flags.DEFINE_string("checkpoint_dir", None, "Where to save, and to resume from.")
flags.DEFINE_integer("checkpoint_steps", 200, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_integer("steps", 1000, "The global step to stop at.", lower_bound=0)
flags.DEFINE_integer("batch_size", 128, "Images in a step, over all workers.", lower_bound=1)
flags.DEFINE_float("learning_rate", 0.001, "Adam's step size.", lower_bound=0)
flags.DEFINE_integer("num_ps", None, "How many of the ranks are parameter servers.", lower_bound=0)
flags.DEFINE_boolean("async", False, "Each worker updates the ps without waiting for the others.")
flags.DEFINE_enum("backend", "auto", ["auto", "shm", "mpi", "grpc", "nccl"], "Carries gradients.")

LAYERS = [784, 512, 512, 10]
REPORT_STEPS = 100


def model(images: tf.Tensor) -> tf.Tensor:
    activations = tf.cast(images, tf.float32) / 255
    for number, (rows, columns) in enumerate(zip(LAYERS, LAYERS[1:]), 1):
        with tf.variable_scope(f"layer{number}"):
            start = tf.truncated_normal_initializer(stddev=(2 / rows) ** 0.5, seed=number)
            weights = tf.get_variable("weights", [rows, columns], initializer=start)
            biases = tf.get_variable("biases", [columns], initializer=tf.zeros_initializer())
        logits = tf.matmul(activations, weights) + biases
        activations = tf.nn.relu(logits)
    return logits


def jitter(images: np.ndarray, numbers: np.random.RandomState) -> np.ndarray:
    """Moves each image by up to a pixel, so that a small training set goes further."""
    padded = np.pad(images.reshape(-1, 28, 28), [(0, 0), (1, 1), (1, 1)], "constant")
    corners = numbers.randint(0, 3, (len(images), 2))
    moved = [image[y : y + 28, x : x + 28] for image, (y, x) in zip(padded, corners)]
    return np.reshape(moved, (-1, 784))


def next_batch(data: mnist_data.Split, step: int, is_async: bool) -> tuple[np.ndarray, np.ndarray]:
    """It depends on the step alone, so a resumed run sees what an unbroken one would."""
    numbers = np.random.RandomState([step, gs.rank() if is_async else 0])
    rows = numbers.randint(0, len(data.labels), FLAGS.batch_size)
    shard = slice(None) if is_async else slice(gs.rank(), None, gs.size())
    return jitter(data.images[rows], numbers)[shard], data.labels[rows][shard]


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments: {' '.join(argv[1:])}")
    tf.logging.set_verbosity(tf.logging.ERROR)
    tf.disable_v2_behavior()
    gs.init(FLAGS.num_ps, backend=FLAGS.backend)
    has_ps = "ps" in gs.cluster_spec().jobs
    if FLAGS["async"].value and not has_ps and gs.size() > 1:
        sys.exit("--async needs a parameter server: add --num_ps=1")
    is_async = FLAGS["async"].value and has_ps
    try:
        training, test = mnist_data.load(FLAGS.data_dir)
    except mnist_data.DataError as error:
        sys.exit(f"--data_dir: {error}")

    with tf.device(gs.replica_device_setter()):
        images, labels = tf.placeholder(tf.uint8, [None, 784]), tf.placeholder(tf.int32, [None])
        logits = model(images)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        # Divided by the average shard, so that shards of unequal size still weigh each image alike.
        loss = tf.reduce_sum(losses) / (FLAGS.batch_size / (1 if is_async else gs.size()))
        correct = tf.reduce_sum(tf.cast(tf.nn.in_top_k(logits, labels, 1), tf.int32))
        with tf.device("/device:CPU:0"):  # The script reads it at every step.
            global_step = tf.train.get_or_create_global_step()
        optimizer = tf.train.AdamOptimizer(FLAGS.learning_rate)
        if not is_async:
            optimizer = gs.DistributedOptimizer(optimizer)
        with tf.control_dependencies([optimizer.minimize(loss, global_step)]):
            next_step = global_step.read_value()

    accuracy = None  # It stays so if a signal stops the job.
    with gs.MonitoredTrainingSession(
        checkpoint_dir=FLAGS.checkpoint_dir,
        save_checkpoint_steps=FLAGS.checkpoint_steps,
        save_summaries_steps=None,
        log_step_count_steps=None,
    ) as sess:

        def evaluate(fetches: tf.Tensor, feeds: dict | None = None) -> int:
            return int(
                sess.run_step_fn(lambda step_context: step_context.session.run(fetches, feeds))
            )

        step = reported = evaluate(global_step)
        if gs.is_chief():
            resumed = f", resuming at step {step}" if step else ""
            way = "asynchronous" if is_async else f"gradients by {gs.backend()}"
            print(
                f"{gs.size()} worker(s), {way}, {len(training.labels)} images{resumed}", flush=True
            )
        since = time.monotonic()
        while step < FLAGS.steps and not sess.should_stop():
            batch = dict(zip([images, labels], next_batch(training, step, is_async)))
            value, step = sess.run([loss, next_step], batch)
            if gs.is_chief() and step // REPORT_STEPS > reported // REPORT_STEPS:
                rate = (step - reported) * FLAGS.batch_size / (time.monotonic() - since)
                print(f"step {step:5d}  loss {value:.4f}  {rate:,.0f} images/s", flush=True)
                reported, since = step, time.monotonic()

        if sess.should_stop():
            return  # SIGTERM or Ctrl-C. The chief saves on the way out.
        if is_async:
            gs.barrier("all updates are in")
        shard = slice(gs.rank(), None, gs.size())
        right = evaluate(correct, {images: test.images[shard], labels: test.labels[shard]})
        accuracy = gs.allreduce(right, "sum") / len(test.labels)
    if gs.is_chief() and accuracy is not None:
        print(f"test accuracy: {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    app.run(main)
