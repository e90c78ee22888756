"""Linear heads on a frozen model's vectors, in NumPy. Nothing here knows a task."""
