"""Refuse token ids that the vocabulary does not have.

Under tensor parallelism each rank masks the ids that it does not hold. So an id outside the vocabulary raises
no error on any rank, and the run trains on zeros.
"""

from functools import cache
from typing import Any

import torch
from megatron.training import get_args, get_run_config, get_tokenizer

from ...compat.fixes.data import on_each_batch
from ...errors import DirgeoError


@cache
def id_limit() -> int:
    """Return the number of valid token ids. Padding rows count only if the user chose the padded size."""
    args, rows = get_args(), get_run_config().tokenizer.padded_vocab_size
    is_chosen = args.dirgeo_chose_vocab_size or not args.pad_vocab_size
    return rows if is_chosen else min(get_tokenizer().vocab_size, rows)


def check_ids(ids: Any, source: str) -> None:
    """Refuse ids outside the vocabulary. `ids` must be on the host, so that no GPU waits for the check."""
    lowest, highest = int(ids.min()), int(ids.max())
    if lowest < 0 or highest >= id_limit():
        raise DirgeoError(
            f"{source} has the token id {lowest if lowest < 0 else highest:,}, which is outside the "
            f"vocabulary of {id_limit():,} tokens. Use the tokenizer that made the data, or preprocess the "
            "data again. For ids that you added yourself, pass --padded-vocab-size."
        )


def check_ids_as_they_load() -> None:
    """Check the ids of each batch in the loader. The check before step 1 reads only part of a large corpus.

    The forward step cannot do this. Under a CUDA graph it runs only once, and its batch is on the GPU.
    """
    on_each_batch(_check_batch)


def _check_batch(batch: Any) -> None:
    """Check one batch, or the list of samples that a packing scheduler gets.

    The padding of those samples is skipped. It may be -1, and the scheduler overwrites it.
    """
    for samples in batch if isinstance(batch, list) else [batch]:
        ids = samples["tokens"]
        if (lengths := samples.get("original_seq_len")) is not None:
            ids = ids[torch.arange(ids.shape[-1]) < lengths]
        check_ids(ids, "A sample")
