"""Measurements of Hugging Face models and of finished runs. Nothing here imports Megatron."""
