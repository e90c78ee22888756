"""Grids of pre-training and fine-tuning runs, and the tables that compare them."""
