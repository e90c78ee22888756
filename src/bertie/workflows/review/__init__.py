"""Reviewing a file: the labels that are probably wrong, and the rows worth labelling next."""
