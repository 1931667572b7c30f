"""Moving NumPy arrays between workers, and agreeing on what to move."""
