"""Parameter servers: placement, and the state that tasks share."""
