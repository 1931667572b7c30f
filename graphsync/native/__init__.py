"""The optional C library, and its loader."""
