"""Find and read Megatron checkpoints without importing Megatron."""
