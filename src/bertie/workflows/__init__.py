"""The verbs. They wire the parts together, and import torch only once the input has passed."""
