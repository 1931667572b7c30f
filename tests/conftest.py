"""Runs before TensorFlow is imported."""

import importlib.util
import os

if importlib.util.find_spec("tf_keras"):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # For tf.layers, from TensorFlow 2.16 on.
