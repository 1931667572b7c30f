"""Building graphs: collectives, the reducer, the optimizer, placement and shared state."""
