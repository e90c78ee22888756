"""Running a model: `Model`, the one prediction path, and the choice of runtime."""
