"""Answers imports of `horovod`, when `graphsync run --as-horovod` puts it on the path."""

import sys

from graphsync import horovod as tensorflow

__version__ = "0.28.1"  # Scripts compare it, as three integers.

sys.modules["horovod.tensorflow"] = tensorflow
sys.modules["horovod.tensorflow.compression"] = tensorflow.compression
sys.modules["horovod.tensorflow.mpi_ops"] = tensorflow.mpi_ops
