"""Pad the documents of a packed micro-batch, so that context parallelism can cut each of them evenly.

Transformer Engine assumes that each rank holds two equal chunks of every document. Megatron pads the
documents of `--sft`, but not those of `--dataloader-inter-document-masking`: it cuts that batch as one
sequence, and attention then pairs the wrong tokens.
"""

from argparse import Namespace
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

PER_TOKEN = ("tokens", "labels", "loss_mask", "position_ids")
QUANTISED_ROWS = 128
"""Every FP8 and FP4 recipe can multiply a matrix whose rows are a multiple of this."""


def context_ranks(args: Namespace) -> int:
    """How many ranks share a sequence. Sequence shards beyond the tensor ranks count too."""
    shards = args.tensor_parallel_num_sequence_shards or 1
    return args.context_parallel_size * max(shards // args.tensor_model_parallel_size, 1)


def pads_documents(args: Namespace) -> bool:
    padded_already = args.sft or args.use_varlen_dataset or args.sequence_packing_scheduler
    return args.dataloader_inter_document_masking and context_ranks(args) > 1 and not padded_already


def pad_documents(batch: dict[str, Any], config: TransformerConfig) -> dict[str, Any]:
    """The flattened batch with padding after each document, and a `padding_mask` that is True there.

    Padding has no loss, and the causal mask hides it from the tokens of its document.
    """
    bounds = batch["cu_seqlens"][0]
    lengths = bounds.diff()
    chunks = 2 * config.context_parallel_size
    padded = lengths + -lengths % chunks
    multiple = chunks * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    padded[-1] += -padded.sum() % (multiple * (QUANTISED_ROWS if config.fp8 or config.fp4 else 1))
    padded_bounds = torch.cat([bounds[:1], padded.cumsum(0).to(bounds.dtype)])

    shifts = (padded_bounds - bounds)[:-1].repeat_interleave(lengths)
    places = torch.arange(len(shifts), device=bounds.device) + shifts
    padding = torch.ones(1, int(padded_bounds[-1]), dtype=torch.bool, device=bounds.device)
    moved = {
        key: batch[key].new_zeros(padding.shape).index_copy_(1, places, batch[key])
        for key in PER_TOKEN
        if batch[key] is not None
    }
    return {
        **batch,
        **moved,
        "padding_mask": padding.index_fill_(1, places, False),
        "cu_seqlens_padded": padded_bounds[None],
        "max_seqlen": padded.max(),
    }
