"""Errors, logging, deadlines, arrays, and the differences between TensorFlow's versions."""
