"""Small models, and training them both on the workers and in one process."""

import numpy as np
import support
import tensorflow.compat.v1 as tf

import graphsync as gs

BATCH = 12


def weights(name, shape, **options):
    """Seeded by the name, so that every graph starts alike."""
    values = np.random.RandomState(sum(name.encode())).randn(*shape).astype(np.float32) / 3
    return tf.get_variable(name, shape, initializer=tf.constant_initializer(values), **options)


def perceptron(x, ids, **options):
    hidden = tf.tanh(
        tf.matmul(x, weights("w1", [5, 4000], **options)) + weights("b1", [4000], **options)
    )
    weights("unused", [2], **options)
    outputs = tf.matmul(hidden, weights("w2", [4000, 7], **options)) / 50
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=outputs)
    )


def embedding(x, ids, **options):
    rows = tf.nn.embedding_lookup(weights("table", [7, 5], **options), ids)
    return tf.reduce_mean(tf.square(rows * weights("scale", [5], **options) - x))


def tied_embedding(x, ids, **options):
    table = weights("table", [7, 5], **options)
    logits = tf.matmul(tf.nn.embedding_lookup(table, ids) + x, table, transpose_b=True)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=logits))


def batch(step):
    numbers = np.random.RandomState(step)
    return numbers.randn(BATCH, 5).astype(np.float32), numbers.randint(0, 7, BATCH)


def inputs():
    return tf.placeholder(tf.float32, [None, 5]), tf.placeholder(tf.int32, [None])


def train_alone(build, steps=4, fed=batch):
    """The reference: no graphsync, and whole batches. `build(x, ids, wrap)` gives what to run."""
    with tf.Graph().as_default(), tf.Session() as sess:
        placeholders = inputs()
        train = build(*placeholders, lambda optimizer, **_: optimizer)
        sess.run(tf.global_variables_initializer())
        for step in range(steps):
            sess.run(train(step) if callable(train) else train, dict(zip(placeholders, fed(step))))
        return sess.run({v.op.name: v for v in tf.global_variables()})


def train_together(build, steps=4, fed=batch, config=None, before_step=lambda step: None):
    with tf.Graph().as_default():
        with tf.device(gs.replica_device_setter()):
            placeholders = inputs()
            train = build(*placeholders, gs.DistributedOptimizer)
        with gs.Session(config) as sess:
            gs.initialize(sess)
            for step in range(steps):
                before_step(step)
                feeds = dict(zip(placeholders, map(support.mine, fed(step))))
                sess.run(train(step) if callable(train) else train, feeds)
            gs.assert_in_sync(sess)
            values = sess.run({v.op.name: v for v in tf.global_variables()})
            gs.barrier()
            return values


def assert_equals_one_process(build, tolerance=2e-5, steps=4, fed=batch, **options):
    alone, together = train_alone(build, steps, fed), train_together(build, steps, fed, **options)
    assert sorted(together) == sorted(alone), (sorted(together), sorted(alone))
    for name, value in alone.items():
        np.testing.assert_allclose(together[name], value, tolerance, tolerance, err_msg=name)
    start = train_alone(build, 0)
    assert any(np.abs(alone[name] - start[name]).max() > 1e-3 for name in alone), "nothing trained"
