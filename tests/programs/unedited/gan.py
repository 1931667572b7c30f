"""Two optimizers in turn, a gradient penalty, and weights that are clipped by hand."""

import batches
import tensorflow.compat.v1 as tf

real, noise = batches.placeholders()
with tf.variable_scope("generator"):
    fake = tf.matmul(noise, batches.variable("w", 2, 4))
with tf.variable_scope("critic", reuse=tf.AUTO_REUSE):
    on_real, on_fake = batches.network(real), batches.network(fake)
(slopes,) = tf.gradients(on_real, [real])
critic_loss = tf.reduce_mean(on_fake - on_real) + tf.reduce_mean(tf.square(slopes))
critic, generator = tf.trainable_variables("critic"), tf.trainable_variables("generator")
train_critic = tf.train.AdamOptimizer(0.02).minimize(critic_loss, var_list=critic)
train_generator = tf.train.AdamOptimizer(0.02).minimize(
    -tf.reduce_mean(on_fake), var_list=generator
)
clip = [weight.assign(tf.clip_by_value(weight, -0.6, 0.6)) for weight in critic]

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for i in range(batches.STEPS):
        sess.run(train_critic, {real: batches.floats(i, 4), noise: batches.floats(i, 2)})
        sess.run(clip)
        if i % 2:
            sess.run(train_generator, {noise: batches.floats(i + 100, 2)})
    tf.train.Saver().save(sess, batches.model_path())
