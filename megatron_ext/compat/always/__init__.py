"""Patch Megatron on every machine. `prepare_megatron` calls each module's `install`."""
