"""What the cells of a table mean, whatever file they came from."""
