"""The native runtime: a forward pass as a list of steps, which a few C kernels run."""
