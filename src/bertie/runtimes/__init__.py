"""The engines that run a model without torch. Each takes a batch, and gives named arrays."""
