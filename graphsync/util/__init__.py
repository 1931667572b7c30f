"""Errors, logging, deadlines, arrays, and checks of arguments."""
