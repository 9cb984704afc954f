"""Translate between Megatron's flags and an `Architecture`. `read` and `write` are each other's inverse."""
