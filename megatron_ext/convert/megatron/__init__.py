"""Read and write Megatron's checkpoints: their shards, their keys and their saved settings."""
