"""Refuse token ids that the vocabulary does not have.

Under tensor parallelism each rank masks the ids that it does not hold. So no rank objects to one that nobody
holds, and the run trains on zeros.
"""

from functools import cache
from typing import Any

from megatron.training import get_args, get_run_config, get_tokenizer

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
