"""Measure Hugging Face models and compare finished runs, without importing Megatron."""
