"""The collectives."""
