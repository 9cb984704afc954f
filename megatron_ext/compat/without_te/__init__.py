"""Patch Megatron where Transformer Engine is not installed. Each module has an `install`."""
