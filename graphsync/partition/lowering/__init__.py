"""Turns a `Program` into the NodeDefs that each worker runs."""
