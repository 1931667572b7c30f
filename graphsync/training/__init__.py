"""The gradient reducer and the optimizer."""
