"""How a process ends: its exit status, signals, and noticing that another has ended."""
