"""HTML pages, model cards and plots, from plain results."""
