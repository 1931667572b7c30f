"""Import it first, to run graphsync's engine in ranks that are too many to load TensorFlow."""

import sys
from unittest import mock

import graphsync


class OpError(Exception):
    def __init__(self, node, op, message, code):
        pass


compat = graphsync.compat = sys.modules["graphsync.compat"] = mock.MagicMock()
sys.modules["tensorflow"] = mock.Mock(compat=mock.Mock(v1=compat.tf))
sys.modules["tensorflow.compat"] = sys.modules["tensorflow"].compat
sys.modules["tensorflow.compat.v1"] = compat.tf
compat.tf.errors.OpError = OpError
compat.tf.is_tensor = lambda value: False
for name in ("InvalidArgument", "OutOfRange", "Unknown", "DeadlineExceeded"):
    setattr(compat.tf.errors, name + "Error", type(name, (OpError,), {}))
for name in ("DType", "IndexedSlices", "SparseTensor"):
    setattr(compat.tf, name, type(name, (), {}))
compat.IndexedSlices = compat.tf.IndexedSlices

from graphsync.native import kernels  # noqa: E402
from graphsync.ops.allreduce import allreduce  # noqa: E402
from graphsync.runtime.api import current, init, rank, size  # noqa: E402

kernels.obstacle = lambda library: None  # The native path opens, though no graph can reach it.
__all__ = ["allreduce", "current", "init", "rank", "size"]
