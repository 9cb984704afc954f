"""Count the rows of a checkpoint's embedding that are tokens, and not Megatron's padding."""

from collections.abc import Mapping
from typing import Any

from ...errors import DirgeoError
from ...matching.tokenizer import NULL
from ...tokenizer import vocabulary_size


def real_vocabulary(arguments: Mapping[str, Any], tokenizer: Any, rows: int) -> tuple[int, list[str]]:
    """Return the count, with notes. A row that might be one is kept."""
    needed = 0 if tokenizer is None else vocabulary_size(tokenizer)
    if needed > rows:
        raise DirgeoError(
            f"The tokenizer has ids up to {needed - 1:,}, and the checkpoint's embedding has {rows:,} rows. "
            "Pass the --tokenizer that the data was made with."
        )
    stated = arguments.get("vocab_size") or 0
    if arguments.get("tokenizer_type") == NULL and stated:
        # Older releases, which have no flag for the end token, put it after the stated vocabulary.
        stated += "null_tokenizer_eod_id" not in arguments
        return min(rows, max(stated, needed)), []
    if tokenizer is None:
        return rows, []
    multiple = arguments.get("make_vocab_size_divisible_by", 128) * arguments.get(
        "tensor_model_parallel_size", 1
    )
    if stated >= needed or rows - needed < multiple:
        return min(rows, max(stated, needed)), []
    return rows, [
        f"The tokenizer has {needed:,} tokens and the embedding {rows:,} rows, more than padding explains. "
        "All rows are kept. Check that this is the tokenizer that the data was made with."
    ]
