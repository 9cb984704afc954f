"""Turn text into the indexed datasets that Megatron trains on."""
