"""Generate a sample of text from one of the demo's models."""

from pathlib import Path

import torch

from ..experiments.folder import EXPORT
from ..hf import load_model, load_tokenizer

SAMPLE_TOKENS = 40


def generate_sample(folder: Path, prompt: str) -> str:
    model, tokenizer = load_model(folder / EXPORT, torch.float32), load_tokenizer(folder / EXPORT)
    inputs = tokenizer(prompt, return_tensors="pt")["input_ids"][
        :, : model.config.max_position_embeddings // 2
    ]
    torch.manual_seed(0)
    tokens = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=SAMPLE_TOKENS, do_sample=True, top_k=20
    )
    return str(tokenizer.decode(tokens[0, inputs.size(1) :]))
