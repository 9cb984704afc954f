"""Stream tensors into sharded safetensors. The library's own writer holds a whole shard in memory."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

SHARD_BYTES = 5 * 10**9
_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class Planned(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def write_safetensors(
    folder: Path, plan: Mapping[str, Planned], tensors: Iterator[tuple[str, Tensor]]
) -> None:
    """`tensors` come in the order of `plan`, which is needed first because a file begins with its index."""
    shards = _shards(plan)
    weight_map = {}
    for number, shard in enumerate(shards, start=1):
        part = "" if len(shards) == 1 else f"-{number:05d}-of-{len(shards):05d}"
        path = folder / f"model{part}.safetensors"
        with path.open("wb") as stream:
            stream.write(_header(shard))
            for name, planned in shard.items():
                _write(stream, name, planned, *next(tensors))
                weight_map[name] = path.name
    assert next(tensors, None) is None
    if len(shards) > 1:
        total = sum(planned.nbytes for planned in plan.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write(stream: IO[bytes], name: str, planned: Planned, given_name: str, tensor: Tensor) -> None:
    assert (given_name, tuple(tensor.shape), tensor.dtype) == (name, *planned)
    stream.write(tensor.contiguous().view(torch.uint8).numpy().data)


def _shards(plan: Mapping[str, Planned]) -> list[dict[str, Planned]]:
    shards: list[dict[str, Planned]] = []
    room = 0
    for name, planned in plan.items():
        if planned.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = planned
        room -= planned.nbytes
    return shards


def _header(shard: Mapping[str, Planned]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, planned in shard.items():
        span = [end, end := end + planned.nbytes]
        entries[name] = {"dtype": _CODES[planned.dtype], "shape": planned.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return len(text).to_bytes(8, "little") + text
