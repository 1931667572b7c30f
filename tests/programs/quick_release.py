"""Frees a graph's functions as soon as a dataset op has ended, again and again, on one core."""

import os

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2

from graphsync import compat
from graphsync.ops.lowering import waiting

tf.disable_v2_behavior()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
fed = tf.placeholder(tf.int64, [])
result = waiting.on_another_thread(compat.define(lambda given: given + 1, tf.int64))([fed])
options = config_pb2.CallableOptions(feed=[fed.name], fetch=[result.name])
config = tf.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
with tf.Session(config=config) as sess:
    for number in range(500):
        assert sess._make_callable_from_options(options)(np.array(number)) == [number + 1]
print("survived")
