"""Text to the indexed datasets that Megatron trains on."""
