"""Export the demo's models, score them, and generate a sample of text from each."""

from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path

import torch
import transformers

from ..analysis.comparison.runs import CHECKPOINTS, EXPORT, ZERO_SHOT
from ..analysis.evaluation.run import evaluate_models
from ..convert import Verifier, export_checkpoint
from ..hf import load_model, load_tokenizer
from .corpus import DemoCorpus

SAMPLE_TOKENS = 40


def export_and_score(folders: Sequence[Path], corpus: DemoCorpus, report: Callable[[str], None]) -> None:
    """Give each run folder its export and its scores. The libraries' progress bars go to a log in it."""
    transformers.logging.disable_progress_bar()
    with Verifier() as verifier:
        for folder in folders:
            with (folder / "score.log").open("w") as log, redirect_stderr(log):
                export = export_checkpoint(folder / CHECKPOINTS, folder / EXPORT, verify=verifier)
                evaluate_models([folder / EXPORT], [corpus.task]).save(folder / ZERO_SHOT)
            assert export.agreement
            report(f"{folder.name}: logits within {export.agreement.difference:.0e} of Megatron's")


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
