"""One file for each file format: from bytes to a table whose rows know their line."""
