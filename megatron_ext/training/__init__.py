"""Pretraining on Megatron's own loop."""
