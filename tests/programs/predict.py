"""Opens a checkpoint's graph and a SavedModel, where graphsync cannot be imported."""

import sys

import tensorflow.compat.v1 as tf

sys.modules["graphsync"] = None
with tf.Graph().as_default(), tf.Session() as sess:
    tf.train.import_meta_graph(sys.argv[1] + "/model.meta").restore(sess, sys.argv[1] + "/model")
    first = sess.run("y:0", {"x:0": 2})
with tf.Graph().as_default(), tf.Session() as sess:
    tf.saved_model.load(sess, ["serve"], sys.argv[1] + "/export")
    print("predictions:", first, sess.run("y:0", {"x:0": 2}))
