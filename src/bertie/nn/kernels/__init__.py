"""Quicker ways to compute the encoder's steps. Each is tested against its plain form."""
