"""Match a Megatron model with the Hugging Face family that computes it. A launch and an export share this."""
