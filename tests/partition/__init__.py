"""The planner's tests, and the generator of random graphs. None starts a process."""
