"""Refuse token ids that the vocabulary does not have.

Under tensor parallelism each rank masks the ids that it does not hold. So no rank objects to one that nobody
holds, and the run trains on zeros.
"""

from functools import cache
from typing import Any

import torch
from megatron.training import get_args, get_run_config, get_tokenizer

from ...compat.fixes.data import on_each_batch
from ...errors import DirgeoError


@cache
def id_limit() -> int:
    """Padding does not count as vocabulary, unless the user chose the size."""
    args, rows = get_args(), get_run_config().tokenizer.padded_vocab_size
    is_chosen = args.dirgeo_chose_vocab_size or not args.pad_vocab_size
    return rows if is_chosen else min(get_tokenizer().vocab_size, rows)


def check_ids(ids: Any, source: str) -> None:
    """`ids` are on the host, so that no GPU waits for the answer."""
    lowest, highest = int(ids.min()), int(ids.max())
    if lowest < 0 or highest >= id_limit():
        raise DirgeoError(
            f"{source} has the token id {lowest if lowest < 0 else highest:,}, and the vocabulary has "
            f"{id_limit():,} tokens. Name the tokenizer that made the data, or preprocess the data again. "
            "For ids that you added yourself, pass --padded-vocab-size."
        )


def check_ids_as_they_load() -> None:
    """The check before step 1 reads only part of a large corpus, so each batch is checked too.

    The forward step is too late for it. Under a CUDA graph its batch is on the GPU, and it runs only once.
    """
    on_each_batch(_check_batch)


def _check_batch(batch: Any) -> None:
    """A packing scheduler is given a list of samples. It overwrites their padding, which may be -1."""
    for samples in batch if isinstance(batch, list) else [batch]:
        ids = samples["tokens"]
        if (lengths := samples.get("original_seq_len")) is not None:
            ids = ids[torch.arange(ids.shape[-1]) < lengths]
        check_ids(ids, "A sample")
