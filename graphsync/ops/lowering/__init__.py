"""Turns the call of a collective into graph nodes."""
