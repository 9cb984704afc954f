"""Faults that Megatron would meet only at the first save, or at the first resume."""

import os
from argparse import Namespace

from megatron.core.dist_checkpointing.strategies.nvrx import NVRX_MIN_VERSION, has_nvrx_async_support
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training.models.gpt import GPTModelConfig

from ..geometry.errors import DirgeoError

TRUST_FP8_STATE = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


def check_saving(args: Namespace) -> list[str]:
    """Refuse what cannot be saved, and return a note on what a resume will need."""
    if args.async_save and not has_nvrx_async_support():
        raise DirgeoError(
            f"--async-save needs another package: pip install 'nvidia-resiliency-ext>={NVRX_MIN_VERSION}'. "
            "Or drop the flag."
        )
    if args.save and args.fp8 and args.fp8_recipe == "delayed" and TRUST_FP8_STATE not in os.environ:
        return [
            f"WARNING: Transformer Engine 2.21 resumes --fp8-recipe delayed only with {TRUST_FP8_STATE}=1, "
            "as its state is a pickle. Set that if you trust the checkpoint's folder, or use another recipe."
        ]
    return []


def check_model_can_be_saved(model: GPTModelConfig) -> None:
    """Megatron gives such a last stage a second output weight, and asserts on it at the first save."""
    last = model.transformer.pipeline_model_parallel_size - 1
    predicting = get_mtp_ranks(list(range(last + 1)), model.transformer)
    if last and last in predicting and model.share_embeddings_and_output_weights:
        raise DirgeoError(
            "Megatron cannot save or load tied embeddings with --mtp-num-layers in a pipeline. "
            "Pass --untie-embeddings-and-output-weights, or use one pipeline stage."
        )
