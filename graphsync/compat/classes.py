"""TensorFlow's classes, for annotations.

TensorFlow ships no type information, so mypy reads `classes.pyi` in place of this file.
"""

import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework import function
from tensorflow.python.ops.variables import Variable

Function = function._DefinedFunction  # What `Defun` makes.
Graph = tf.Graph
IndexedSlices = tf.IndexedSlices
Operation = tf.Operation
Tensor = tf.Tensor

__all__ = ["BaseSession", "Function", "Graph", "IndexedSlices", "Operation", "Tensor", "Variable"]
