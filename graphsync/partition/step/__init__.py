"""Reads what TensorFlow would run for some fetches and feeds, and makes a `Step` of it."""
