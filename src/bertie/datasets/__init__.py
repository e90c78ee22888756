"""From a user's file to a checked, split set of examples, and the baselines on it."""
