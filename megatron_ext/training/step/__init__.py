"""Fetch a micro-batch and run the model on it, in each training step."""
