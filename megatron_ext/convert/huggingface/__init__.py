"""Read and write a Hugging Face model's folder: weights, config, tokenizer and model card."""
