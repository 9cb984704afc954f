"""Classify each of Megatron's settings once, for refusals, resume warnings, export, `compare` and docs."""
