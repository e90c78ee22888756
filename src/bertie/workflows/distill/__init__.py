"""Distillation. `workflow.py` reads from top to bottom, and the other files are its steps."""
