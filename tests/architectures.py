"""Small models of the kinds that old scripts train. Each returns its loss and a maker of feeds.

A maker takes a RandomState, a number of rows and a length. None needs Keras.
"""

import numpy as np
import tensorflow.compat.v1 as tf

WORDS = 30


def variable(name, *shape):
    return tf.get_variable(name, shape, initializer=tf.glorot_uniform_initializer(len(name)))


def dense(x, width, name):
    return tf.nn.bias_add(
        tf.tensordot(x, variable(name, int(x.shape[-1]), width), 1), variable(name + "_b", width)
    )


def _words(rows=None, time_major=False):
    shape = [rows, None][:: -1 if time_major else 1]
    words, labels = tf.placeholder(tf.int32, shape), tf.placeholder(tf.int32, shape)
    lengths = tf.placeholder(tf.int32, [rows])

    def feeds(numbers, rows, length):
        drawn = numbers.randint(0, WORDS, [2, *[rows, length][:: -1 if time_major else 1]])
        return {words: drawn[0], labels: drawn[1], lengths: numbers.randint(1, length + 1, rows)}

    return words, labels, lengths, feeds


def _per_token(outputs, labels, lengths, time_major=False):
    logits = dense(outputs, WORDS, "output")
    mask = tf.sequence_mask(lengths, tf.shape(labels)[0 if time_major else 1], tf.float32)
    mask = tf.transpose(mask) if time_major else mask
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)


def _embedded(words, width):
    return tf.nn.embedding_lookup(variable("embedding", WORDS, width), words)


def convnet(side=6, width=4, depth=2, seed=1):
    images, labels = tf.placeholder(tf.float32, [None, side * side * 3]), tf.placeholder(tf.int64)
    training = tf.placeholder_with_default(False, [])
    x = tf.reshape(images, [-1, side, side, 3])
    for layer in range(depth):
        x = tf.nn.conv2d(x, variable(f"kernel{layer}", 3, 3, int(x.shape[-1]), width), 1, "SAME")
        scale, offset = variable(f"scale{layer}", width), variable(f"offset{layer}", width)
        moving = [tf.Variable(tf.ones([width]), trainable=False) for _ in range(2)]
        x, *statistics = tf.cond(
            training,
            lambda: tf.nn.fused_batch_norm(x, scale, offset)[:3],  # noqa: B023
            lambda: tf.nn.fused_batch_norm(x, scale, offset, *moving, is_training=False)[:3],  # noqa: B023
        )
        for old, new in zip(moving, statistics):
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, old.assign_sub(0.1 * (old - new)))
        x = tf.nn.relu(x)
    x = tf.nn.dropout(
        tf.reshape(tf.nn.max_pool(x, 2, 2, "SAME"), [-1, side * side * width // 4]),
        rate=0.2,
        seed=seed,
    )
    logits = dense(x, 5, "output")
    tf.add_to_collection(
        tf.GraphKeys.UPDATE_OPS, tf.metrics.accuracy(labels, tf.argmax(logits, 1))[1]
    )

    def feeds(numbers, rows, length):
        pixels = numbers.normal(size=(rows, side * side * 3)).astype(np.float32)
        return {images: pixels, labels: numbers.randint(0, 5, rows), training: True}

    return tf.losses.sparse_softmax_cross_entropy(labels, logits), feeds


def lstm_step(x, state, name="lstm"):
    kernel = variable(name, int(x.shape[-1] + state[1].shape[-1]), 4 * int(state[1].shape[-1]))
    i, j, f, o = tf.split(
        tf.concat([x, state[1]], 1) @ kernel + variable(name + "_b", kernel.shape[1]), 4, 1
    )
    cell = state[0] * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
    return cell, tf.tanh(cell) * tf.sigmoid(o)


def unrolled_lstm(rows=6, length=3, width=4):
    """With its batch size among its constants, as in the Penn Treebank tutorial."""
    words, labels = (tf.placeholder(tf.int32, [rows, length]) for _ in range(2))
    inputs, state, outputs = _embedded(words, width), [tf.zeros([rows, width])] * 2, []
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        for time in range(length):
            state = lstm_step(inputs[:, time], state)
            outputs.append(state[1])
    logits = dense(tf.reshape(tf.concat(outputs, 1), [-1, width]), WORDS, "output")
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=tf.reshape(labels, [-1]), logits=logits
    )

    def feeds(numbers, *_):
        return dict(zip([words, labels], numbers.randint(0, WORDS, [2, rows, length])))

    return tf.reduce_sum(losses) / rows, feeds


def _loop(inputs, name, memory=None, seed=None):
    """Over time-major inputs, and perhaps with attention."""
    width = int(inputs.shape[-1])
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        zeros = tf.zeros([tf.shape(inputs)[1], width])
        lstm_step(zeros, [zeros] * 2)  # Its variables are made outside the loop.

        def turn(state, x):
            if memory is not None:
                scores = tf.nn.softmax(tf.reduce_sum(memory * state[1][:, None], 2))
                x += tf.matmul(scores[:, None], memory)[:, 0]
            return lstm_step(x if seed is None else tf.nn.dropout(x, rate=0.2, seed=seed), state)

        return tf.scan(turn, inputs, (zeros, zeros), parallel_iterations=1 if seed else 10)[1]


def dynamic_lstm(width=4, time_major=False, seed=None):
    words, labels, lengths, feeds = _words(time_major=time_major)
    swap = tf.identity if time_major else lambda x: tf.transpose(x, [1, 0, 2])
    outputs = swap(_loop(swap(_embedded(words, width)), "rnn", seed=seed))
    return _per_token(outputs, labels, lengths, time_major), feeds


def translator():
    """A bidirectional encoder, and a decoder with attention."""
    words, labels, lengths, feeds = _words(time_major=True)
    inputs = _embedded(words, 4)
    backward = _loop(tf.reverse_sequence(inputs, lengths, 0, 1), "backward")
    memory = _loop(inputs, "forward") + tf.reverse_sequence(backward, lengths, 0, 1)
    outputs = _loop(inputs, "decoder", tf.transpose(memory, [1, 0, 2]))
    return _per_token(outputs, labels, lengths, True), feeds


def transformer(width=8, layers=1, heads=2, seed=2):
    words, labels, lengths, feeds = _words()
    rows, length = tf.shape(words)[0], tf.shape(words)[1]
    x = _embedded(words, width) + variable("positions", 128, width)[:length]
    hidden = -1e4 * (1 - tf.sequence_mask(lengths, length, tf.float32))[:, None, None]

    def normalized(x):
        mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
        return (x - mean) * tf.rsqrt(variance + 1e-6)

    for layer in range(layers):
        parts = tf.reshape(
            dense(x, 3 * width, f"qkv{layer}"), [rows, length, 3, heads, width // heads]
        )
        q, k, v = tf.unstack(parts, axis=2)
        attention = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / width**0.5 + hidden)
        mixed = tf.einsum("bhqk,bkhd->bqhd", tf.nn.dropout(attention, rate=0.1, seed=seed), v)
        x = normalized(x + dense(tf.reshape(mixed, [rows, length, width]), width, f"mix{layer}"))
        x = normalized(
            x + dense(tf.nn.relu(dense(x, 4 * width, f"up{layer}")), width, f"down{layer}")
        )
    return _per_token(x, labels, lengths), feeds


def gan():
    """The critic's loss, with a gradient penalty. The noise is no input."""
    real = tf.placeholder(tf.float32, [6, 3])
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        fake = dense(tf.tanh(dense(tf.random_normal([6, 2], seed=1), 4, "g1")), 3, "g2")

        def critic(x):
            return dense(tf.nn.leaky_relu(dense(x, 4, "d1")), 1, "d2")

        between = real + tf.random_uniform([6, 1], seed=2) * (fake - real)
        slopes = tf.norm(tf.gradients(critic(between), between)[0], axis=1)
        loss = tf.reduce_mean(critic(fake) - critic(real)) + tf.reduce_mean((slopes - 1) ** 2)
    return loss, lambda numbers, *_: {real: numbers.normal(size=(6, 3))}


def word_vectors():
    words, labels = tf.placeholder(tf.int32, [None, 2]), tf.placeholder(tf.int64, [None, 1])
    given = variable("classes", WORDS, 4), variable("biases", WORDS), labels
    context = tf.reduce_mean(_embedded(words, 4), 1)
    sampled = tf.random.log_uniform_candidate_sampler(labels, 1, 20, True, WORDS, seed=3)
    losses = tf.nn.sampled_softmax_loss(*given, context, 20, WORDS, sampled_values=sampled)

    def feeds(numbers, rows, _):
        drawn = numbers.randint(0, WORDS, [rows, 3])
        return {words: drawn[:, :2], labels: drawn[:, 2:]}

    return tf.reduce_mean(losses), feeds


def training(loss, optimizer=None):
    """With clipping, a schedule and an average of the weights."""
    step, weights = tf.train.get_or_create_global_step(), tf.trainable_variables()
    optimizer = optimizer or tf.train.MomentumOptimizer(
        tf.train.exponential_decay(0.1, step, 1, 0.9), 0.5
    )
    gradients = tf.gradients(loss, weights)
    with tf.control_dependencies([loss]):  # Or one process may update a weight before it reads it.
        gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
    with tf.control_dependencies([optimizer.apply_gradients(zip(gradients, weights), step)]):
        average = tf.train.ExponentialMovingAverage(0.5).apply(weights[:1])
    return tf.group(average, *tf.get_collection(tf.GraphKeys.UPDATE_OPS))
