"""Opens a checkpoint's graph and a SavedModel, where graphsync cannot be imported."""

import sys

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

sys.modules["graphsync"] = None
with tf.Graph().as_default(), tf.Session() as sess:
    tf.train.import_meta_graph(sys.argv[1] + "/model.meta").restore(sess, sys.argv[1] + "/model")
    first = sess.run("y:0", {"x:0": 2})
with tf.Graph().as_default(), tf.Session() as sess:
    tf.saved_model.load(sess, ["serve"], sys.argv[1] + "/export")
    second = sess.run("y:0", {"x:0": 2})
with context.eager_mode():  # TensorFlow 2's loader reads every function, needed or not.
    model = tf.saved_model.load_v2(sys.argv[1] + "/export")
    third = model.signatures["serving_default"](x=tf.constant(2.0))["y"].numpy()
print("predictions:", first, second, third)
