"""Map a rank's slice of a flattened parameter to rectangular pieces of Megatron's checkpoint.

ZeRO gives a rank consecutive elements, which begin and end anywhere. A checkpoint is made of rectangular
boxes. In a matrix, a run of consecutive elements needs at most three boxes: the end of a row, complete rows,
and the start of a row. So each rank writes and reads its own elements in place. Nothing is gathered, and the
files do not depend on the layout.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from ...errors import DirgeoError

Shape = tuple[int, ...]
type Entry = ShardedTensor | ShardedTensorFactory


def is_entry(value: object) -> bool:
    return isinstance(value, ShardedTensor | ShardedTensorFactory)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The corner and the size of boxes that hold the elements from `start` to `stop`, in their order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for corner, size in boxes(shape[1:], within, end):
                yield (index, *corner), (1, *size)
            start += end - within


def pieces(entry: Entry, shape: Shape, start: int, run: Tensor, prefix: str = "") -> dict[str, ShardedTensor]:
    """Views of `run`, which begins at element `start` of the parameter that `entry` describes."""
    result = {}
    for part in _parts(entry, shape):
        first = part.data.storage_offset()
        begin, end = max(start, first), min(start + run.numel(), first + part.data.numel())
        for corner, size in boxes(tuple(part.local_shape), begin - first, end - first):
            corner = (0,) * part.prepend_axis_num + corner
            offset = tuple(a + b for a, b in zip(part.global_offset, corner, strict=True))
            count = math.prod(size)
            result[f"{prefix}{part.key}{offset}"] = replace(
                part,
                key=f"{prefix}{part.key}",
                data=run.detach().narrow(0, begin - start, count).view(size),
                dtype=run.dtype,
                local_shape=size,
                global_offset=offset,
                axis_fragmentations=None,
                # The last index counts data-parallel copies, and a piece has none.
                replica_id=(*part.replica_id[:-1], 0) if isinstance(part.replica_id, tuple) else 0,
            )
            begin += count
    return result


def _parts(entry: Entry, shape: Shape) -> list[ShardedTensor]:
    """Return the stored parts of a parameter, as views of an empty tensor. A gated MLP has two parts."""
    whole = torch.empty(shape, dtype=entry.data.dtype, device="meta")
    entry = replace(entry, data=whole)
    built = entry.build() if isinstance(entry, ShardedTensorFactory) else entry
    parts = list(nested_values([built]))
    if not all(p.data is whole or (p.data._base is whole and p.data.is_contiguous()) for p in parts):
        raise DirgeoError(
            f"--deepspeed cannot save {entry.key}, because that tensor's layout in a checkpoint differs "
            "from its layout in memory. Train without --deepspeed."
        )
    return parts
