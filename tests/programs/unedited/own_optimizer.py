"""An optimizer with nothing but apply_gradients, and a step that is counted by hand."""

import batches
import tensorflow.compat.v1 as tf


class SignedDecay(tf.train.Optimizer):
    def __init__(self, rate):
        super().__init__(False, "SignedDecay")
        self.rate = rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        writes = []
        for gradient, weight in grads_and_vars:
            scale = tf.Variable(tf.ones(weight.shape), False, name=weight.op.name + "/scale")
            next_scale = 0.9 * scale + 0.1 * tf.square(gradient)
            change = gradient / tf.sqrt(next_scale) + 0.01 * weight
            with tf.control_dependencies([change]):
                writes += [weight.assign(weight - self.rate * change), scale.assign(next_scale)]
        return tf.group(*writes, name=name)


x, y = batches.placeholders()
loss, weights = batches.error(x, y), tf.trainable_variables()
gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 0.5)
step = tf.train.get_or_create_global_step()
train_op = SignedDecay(0.1).apply_gradients(zip(gradients, weights), global_step=step)
train_op = tf.group(train_op, step.assign(step + 1))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        sess.run(train_op, {x: batches.floats(i, 4), y: batches.floats(i, 2)})
    tf.train.Saver().save(sess, batches.model_path())
