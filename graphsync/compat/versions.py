"""The releases of TensorFlow, and how they differ."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
ALLOCATING_SETS_THE_OUTPUT = VERSION >= (2, 1)  # Of TF_AllocateOutput, in the C API.
SERVER_CAN_SHARE_ITS_PORT = VERSION >= (2, 15)  # By TF_GRPC_REUSE_PORT.
XLA_OPENS_EVERY_GPU = VERSION < (2, 4)  # Its XLA_GPU devices ignore `device_count`.
TESTED_VERSIONS = [(1, 15), (2, 15), (2, 22)]

# Attributes of nodes.
COLOCATION, KERNEL_LABEL, OUTPUT_SHAPES = "_class", "_kernel", "_output_shapes"


def is_tested() -> bool:
    return VERSION in TESTED_VERSIONS
