"""Find the edit points of a family that has no module, and prove them by running the model."""
