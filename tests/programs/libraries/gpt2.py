"""gpt-2-simple's model, loss and accumulating optimizer. Its `finetune` needs a download."""

import os
import sys

import numpy as np
import tensorflow as tf
from gpt_2_simple.src import accumulate, model

tf.set_random_seed(1)
numbers, settings = np.random.RandomState(0), model.default_hparams()
settings.override_from_dict({"n_vocab": 50, "n_ctx": 12, "n_embd": 16, "n_head": 2, "n_layer": 2})
tokens = tf.placeholder(tf.int32, [6, None])
logits = model.model(hparams=settings, X=tokens)["logits"]
losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tokens[:, 1:], logits=logits[:, :-1])
adam = tf.train.AdamOptimizer(0.01, epsilon=1e-4)
optimizer = accumulate.AccumulatingOptimizer(adam, tf.trainable_variables())
reset, add = optimizer.reset(), optimizer.compute_gradients(tf.reduce_mean(losses))
apply = optimizer.apply_gradients()
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for step in range(5):
        sess.run(reset)
        for _ in range(2):
            sess.run(add, {tokens: numbers.randint(0, 50, [6, 8 + step])})
        print("loss:", sess.run(apply))
    tf.train.Saver().save(sess, os.path.join(sys.argv[1], "model"))
