"""Look inside the token files before the model is built: for empty splits, and for another tokenizer's ids.

The ranks share the files out. Each reads a sample of bounded size, so the time does not grow with the corpus.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch.distributed as dist
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.training import get_tokenizer, print_rank_0
from megatron.training.config import PretrainConfigContainer

from ...errors import DirgeoError, explaining
from ..resume.data_order import Shard
from ..resume.data_position import read_shard
from ..step.vocabulary import check_ids
from .data import SPLITS, local_prefixes

SAMPLED_BYTES = 64 << 20
"""For each rank, over all its files."""
PLACES = 64
"""The sample comes from this many places, so that a corpus that changes its tokenizer is caught."""
DOCUMENTS = 16
"""How many documents must end alike before their last id counts as an end token."""


class _Outcome(NamedTuple):
    shards: list[Shard]
    warnings: list[str]
    fault: str | None = None


def check_shards_fit(run: PretrainConfigContainer) -> dict[str, Shard]:
    """Check the shards, and return what each holds by its prefix."""
    own = local_prefixes(run.data)[dist.get_rank() :: dist.get_world_size()]
    found, data = _Outcome([], []), run.data.dataset
    try:
        for prefix in own:
            fault = f"{prefix} is not a whole pair of .idx and .bin"
            with explaining(fault, "Copy it again, or preprocess again."):
                index = IndexedDataset(prefix, mmap=False).index
            found.warnings.extend(_check(run, prefix, index, len(own)))
            found.shards.append(read_shard(prefix, index, data.split if data.blend else None))
    except DirgeoError as error:
        found = _Outcome([], [], str(error))
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, found)
    if refusal := next((each.fault for each in everyone if each.fault), None):
        raise DirgeoError(refusal)
    if warning := next((warning for each in everyone for warning in each.warnings), None):
        print_rank_0(f"dirgeo: WARNING: {warning}")
    return {shard.path: shard for each in everyone for shard in each.shards}


def _check(run: PretrainConfigContainer, prefix: str, index: Any, sharing: int) -> Iterator[str]:
    lengths, width, path = index.sequence_lengths, index.dtype_size, Path(f"{prefix}.bin")
    _check_splits(run, prefix, lengths)
    tokens = int(index.sequence_pointers[-1]) // width + int(lengths[-1])
    if (size := path.stat().st_size) < tokens * width:
        raise DirgeoError(f"{path} has {size:,} of its {tokens * width:,} bytes. Copy it again.")

    def read(start: int, count: int) -> Any:
        return numpy.fromfile(path, index.dtype, min(count, tokens - start), offset=start * width)

    places = max(PLACES // sharing, 2)
    count = max(SAMPLED_BYTES // (sharing * places * width), 1)
    for start in {int(start) for start in numpy.linspace(0, max(tokens - count, 0), places)}:
        check_ids(read(start, count), prefix)
    if sharing <= PLACES and len(lengths) >= DOCUMENTS:
        chosen = numpy.linspace(0, len(lengths) - 1, DOCUMENTS, dtype=int)
        ends = (int(index.sequence_pointers[i]) // width + int(lengths[i]) for i in chosen if lengths[i])
        last_ids, expected = {int(read(end - 1, 1)[0]) for end in ends}, get_tokenizer().eod
        if len(last_ids) == 1 and expected not in last_ids:
            yield (
                f"the documents of {prefix} end with id {last_ids.pop()}, and the tokenizer's end token is "
                f"{expected}. Check that the flags name the tokenizer that made the data."
            )


def _check_splits(run: PretrainConfigContainer, prefix: str, lengths: Any) -> None:
    """Megatron repeats a split until it has enough tokens, which for an empty one never ends."""
    if not _has_tokens(lengths):
        raise DirgeoError(f"{prefix} holds no tokens. Take it off the data paths.")
    data = run.data.dataset
    for name, share in zip(SPLITS, data.split_matrix if data.blend else (), strict=False):
        if share and not _has_tokens(
            lengths[round(share[0] * len(lengths)) : round(share[1] * len(lengths))]
        ):
            raise DirgeoError(
                f"--split {data.split} gives the {name} split none of the {len(lengths):,} documents of "
                f"{prefix}. Give that split a larger share, or 0."
            )


def _has_tokens(lengths: Any) -> bool:
    return bool(lengths[:1].any() or lengths.any())  # the first one nearly always settles it
