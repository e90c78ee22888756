"""Training an embedding model. `workflow.py` reads from top to bottom."""
