"""Look inside the token files before the model is built: for empty splits, and for another tokenizer's ids.

The files are divided among the ranks. Each rank reads a sample of bounded size, so the time does not grow
with the corpus.
"""

import json
import shlex
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch.distributed as dist
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.training import get_args, get_tokenizer
from megatron.training.config import PretrainConfigContainer

from ...errors import DirgeoError, explaining
from ...shard_record import SUFFIX, ShardRecord
from ...tokenizer import Vocabulary
from ..resume.data_order import Shard
from ..resume.data_position import read_shard
from ..step.vocabulary import check_ids
from .data import SPLITS, check_prefix, local_prefixes

SAMPLED_BYTES = 64 << 20
"""For each rank, over all its files."""
PLACES = 64
"""The sample comes from this many places, so that a corpus that changes its tokenizer is caught."""
DOCUMENTS = 16
"""How many documents must end alike before their last id counts as an end token."""
_LAST_TOKENS = 256
"""How many final tokens of each document are searched for that id. An end token occurs only at the end."""


class ReadShard(NamedTuple):
    shard: Shard
    record: ShardRecord | None
    foreign_end: int | None
    """For files with no record: the id that ends their documents, if it is not the tokenizer's end token."""


def read_shards(run: PretrainConfigContainer, vocabulary: Vocabulary | None, alone: bool) -> list[ReadShard]:
    """Check the shards, and return what each holds. `vocabulary` is None for the null tokenizer.

    With `alone`, the ranks are not connected, and this one reads all shards.
    """
    rank, ranks = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
    own, found, fault = local_prefixes(run.data)[rank::ranks], [], None
    digest_for = cache(vocabulary.digest) if vocabulary else None
    try:
        found = [_read(run, prefix, len(own), vocabulary, digest_for) for prefix in own]
    except DirgeoError as error:
        fault = str(error)
    everyone: list[Any] = [(found, fault)] * ranks
    if not alone:
        dist.all_gather_object(everyone, (found, fault))
    if refusal := next((fault for _, fault in everyone if fault), None):
        raise DirgeoError(refusal)
    shards = [each for found, _ in everyone for each in found]
    recorded = {each.record.tokenizer.tokens: each.shard.path for each in shards if each.record}
    if vocabulary is None and len(recorded) > 1:
        first, second, *_ = recorded.values()
        raise DirgeoError(
            f"{first} and {second} were made by different tokenizers. Preprocess one of them again."
        )
    return shards


def _read(
    run: PretrainConfigContainer,
    prefix: str,
    sharing: int,
    vocabulary: Vocabulary | None,
    digest_for: Callable[[int], Any] | None,
) -> ReadShard:
    check_prefix(prefix)
    with explaining(f"{prefix} is not a complete .idx and .bin pair", "Copy it again, or preprocess again."):
        index = IndexedDataset(prefix, mmap=False).index
    lengths, width, path = index.sequence_lengths, index.dtype_size, Path(f"{prefix}.bin")
    _check_splits(run, prefix, lengths)
    _check_counts(prefix, index)
    tokens = int(index.sequence_pointers[-1]) // width + int(lengths[-1])
    if (size := path.stat().st_size) < tokens * width:
        raise DirgeoError(f"{path} has only {size:,} of its {tokens * width:,} bytes. Copy it again.")
    if record := ShardRecord.read(prefix):
        _check_record(prefix, record, digest_for)

    def read(start: int, count: int) -> Any:
        return numpy.fromfile(path, index.dtype, min(count, tokens - start), offset=start * width)

    places = max(PLACES // sharing, 2)
    count = max(SAMPLED_BYTES // (sharing * places * width), 1)
    for start in {int(start) for start in numpy.linspace(0, max(tokens - count, 0), places)}:
        check_ids(read(start, count), prefix)
    end = record.tokenizer.end if record else _end_token(index, read) if sharing <= PLACES else None
    if end == get_tokenizer().eod or (vocabulary and (record or _ends_a_sentence(vocabulary, end))):
        end = None
    data = run.data.dataset
    return ReadShard(read_shard(prefix, index, data.split if data.blend else None), record, end)


def _check_record(prefix: str, record: ShardRecord, digest_for: Callable[[int], Any] | None) -> None:
    """Refuse a shard that another tokenizer made. Tokens that were added to the tokenizer later are fine."""
    if digest_for and (difference := record.tokenizer.difference_to(digest_for(record.tokenizer.size))):
        raise DirgeoError(
            f"This launch's tokenizer is not the one that made {prefix}: {difference}. Preprocess the text "
            f"again, or delete {prefix}{SUFFIX} if you know that the two tokenizers agree.\nThe tokenizer's "
            f"flags for these files are: {shlex.join(record.tokenizer_flags)}"
        )


def _end_token(index: Any, read: Callable[[int, int], Any]) -> int | None:
    """Return the id that ends every sampled document, and occurs nowhere else in them."""
    lengths = index.sequence_lengths
    chosen = {int(i) for i in numpy.linspace(0, len(lengths) - 1, DOCUMENTS) if lengths[int(i)] > 1}
    if len(chosen) < DOCUMENTS:
        return None
    ends = {i: int(index.sequence_pointers[i]) // index.dtype_size + int(lengths[i]) for i in chosen}
    counts = {i: min(int(lengths[i]), _LAST_TOKENS) for i in chosen}
    tails = [read(ends[i] - counts[i], counts[i]) for i in chosen]
    last = int(tails[0][-1])
    return last if all(tail[-1] == last and last not in tail[:-1] for tail in tails) else None


def _ends_a_sentence(vocabulary: Vocabulary, number: int | None) -> bool:
    """Return whether the token is punctuation or white space.

    One-line documents that have no end token all end with a full stop or a newline.
    """
    token = vocabulary.tokens.get(number, "x") if number is not None else "x"
    return all(unicodedata.category(x)[0] in "PZC" for x in str(token).replace("Ċ", "").replace("<0x0A>", ""))


def _check_counts(prefix: str, index: Any) -> None:
    """Refuse an outdated --per-dataset-sequences-path. Megatron takes the index sizes from it unchecked."""
    if path := get_args().per_dataset_sequences_path:
        listed = _listed_counts(path).get(prefix)
        if listed and list(listed) != [index.sequence_count, index.document_count]:
            raise DirgeoError(
                f"--per-dataset-sequences-path {path} was made for an earlier version of {prefix}. Create "
                "it again, or drop the flag."
            )


@cache
def _listed_counts(path: str) -> dict[str, Any]:
    return dict(json.loads(Path(path).read_bytes()))


def _check_splits(run: PretrainConfigContainer, prefix: str, lengths: Any) -> None:
    """Refuse an empty split. Megatron repeats a split until it has enough tokens, so it would never stop."""
    if not _has_tokens(lengths):
        raise DirgeoError(f"{prefix} holds no tokens. Remove it from the data paths.")
    data = run.data.dataset
    for name, share in zip(SPLITS, data.split_matrix if data.blend else (), strict=False):
        if share and not _has_tokens(
            lengths[round(share[0] * len(lengths)) : round(share[1] * len(lengths))]
        ):
            raise DirgeoError(
                f"--split {data.split} leaves the {name} split empty, because {prefix} has only "
                f"{len(lengths):,} documents. Raise that split's share, or set it to 0."
            )


def _has_tokens(lengths: Any) -> bool:
    return bool(lengths[:1].any() or lengths.any())  # the first one nearly always settles it
