"""TensorFlow's classes, for annotations.

TensorFlow ships no type information, so mypy reads `classes.pyi` in place of this file.
"""

import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.ops.variables import Variable

Graph = tf.Graph
Operation = tf.Operation
Tensor = tf.Tensor

__all__ = ["BaseSession", "Graph", "Operation", "Tensor", "Variable"]
