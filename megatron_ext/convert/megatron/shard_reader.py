"""Read a torch_dist checkpoint one layer's weight at a time.

torch's own loader would unpickle the index again, and searches all of a key's pieces for each request.
"""

import io
import re
import zipfile
from collections import defaultdict
from itertools import product
from math import prod
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata

from ...checkpoints.metadata import INDEX, damaged, reading
from ...errors import DirgeoError
from ...families.common.architecture import Architecture
from ...families.common.weights import EMBEDDING, Weight
from ...settings.hybrids import layer_pattern
from .checkpoint import Checkpoint
from .keys import Place, in_sections, places_in_pattern, possible_places

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ONLY_GPT = "Only Megatron's own GPT model can be exported."
_OPTIMIZER = r"(chained_\d+\.)*optimizer\."


def embedding_entry(checkpoint: Checkpoint) -> TensorStorageMetadata:
    entry = checkpoint.index.state_dict_metadata.get(f"{EMBEDDING}.weight")
    if not isinstance(entry, TensorStorageMetadata):
        raise DirgeoError(f"{checkpoint.folder} has no {EMBEDDING}.weight. {_ONLY_GPT}")
    return entry


class ShardReader:
    """Reads a checkpoint's weights. The constructor checks that no tensor is missing or extra."""

    def __init__(
        self, checkpoint: Checkpoint, model: Architecture, weights: list[Weight], skip_mtp: bool
    ) -> None:
        self.checkpoint, self.model = checkpoint, model
        self.dtype = embedding_entry(checkpoint).properties.dtype
        skipped = re.compile(_OPTIMIZER + (r"|mtp\." if skip_mtp else ""))
        self.entries = {
            key: entry
            for key, entry in checkpoint.index.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata) and not skipped.match(key)
        }
        self.places = {weight: self._find(model, weight) for weight in weights}
        ranks = {place.key: len(place.stack) for places in self.places.values() for place in places}
        if unknown := sorted(self.entries.keys() - ranks.keys()):
            raise DirgeoError(
                f"{checkpoint.folder} has tensors that no Hugging Face model family has ({len(unknown)} in "
                f"all), such as {unknown[0]}. An export without them would give different results."
            )
        self.pieces: dict[tuple[str, tuple[int, ...]], list[ChunkStorageMetadata]] = defaultdict(list)
        for key, rank in ranks.items():
            entry = self.entries[key]
            if sum(prod(piece.sizes) for piece in entry.chunks) != prod(entry.size):
                raise damaged(checkpoint.folder / INDEX, f"lists only a part of {key}")
            for piece in entry.chunks:
                spans = zip(piece.offsets[:rank], piece.sizes[:rank], strict=True)
                for position in product(*(range(start, start + size) for start, size in spans)):
                    self.pieces[key, position].append(piece)

    def _find(self, model: Architecture, weight: Weight) -> list[Place]:
        places_of = places_in_pattern if layer_pattern(self.checkpoint.arguments) else possible_places
        candidates = list(places_of(model, weight))
        # With one key for each shard, the two halves of a gated MLP are stored apart.
        half = weight.shape[0] // 2
        halves = [{place._replace(key=f"{place.key}_{x}"): half for x in "wv"} for place in candidates]
        for places in (*(in_sections(place, weight) for place in candidates), *halves):
            if all(place.key in self.entries for place in places):
                for place, rows in places.items():
                    self._check(place, weight, rows)
                return list(places)
        raise DirgeoError(
            f"{self.checkpoint.folder} lacks the tensor {candidates[0].key}, which its saved arguments "
            f"require. {_ONLY_GPT}"
        )

    def _check(self, place: Place, weight: Weight, rows: int) -> None:
        entry = self.entries[place.key]
        expected = (
            *place.stack,
            max(rows, entry.size[0]) if weight.spans_vocabulary else rows,
            *weight.shape[1:],
        )
        if tuple(entry.size) != expected or entry.properties.dtype not in DTYPES:
            raise DirgeoError(
                f"{place.key} is {entry.properties.dtype} of shape {tuple(entry.size)}, but the saved "
                f"arguments require 16- or 32-bit floats of shape {expected}. {_ONLY_GPT}"
            )

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return self.entries[self.name_of(weight)].properties.dtype

    def name_of(self, weight: Weight) -> str:
        return self.places[weight][0].key

    def read(self, weight: Weight) -> Tensor:
        parts = [self._assemble(place) for place in self.places[weight]]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return whole[: self.model.vocab_size] if weight.spans_vocabulary else whole

    def _assemble(self, place: Place) -> Tensor:
        entry, rank = self.entries[place.key], len(place.stack)
        if len(pieces := self.pieces[place.key, place.position]) == 1:
            return self._load(place, pieces[0])
        whole = torch.empty(entry.size[rank:], dtype=entry.properties.dtype)
        for piece in pieces:
            spans = zip(piece.offsets[rank:], piece.sizes[rank:], strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = self._load(place, piece)
        return whole

    def _load(self, place: Place, piece: ChunkStorageMetadata) -> Tensor:
        stored = self.checkpoint.index.storage_data[MetadataIndex(place.key, piece.offsets)]
        with reading(self.checkpoint.folder / stored.relative_path) as stream:
            archive: Any = _Window(stream, stored.offset, stored.length)
            _check_sums(archive)
            archive.seek(0)
            tensor = torch.load(archive, map_location="cpu", weights_only=True).detach().reshape(piece.sizes)
        return tensor[tuple(at - start for at, start in zip(place.position, piece.offsets, strict=False))]


def _check_sums(stream: IO[bytes]) -> None:
    """Check the CRCs. torch.load does not, and verification would load the same damage on both sides."""
    with zipfile.ZipFile(stream) as archive:
        # torch can be configured to write zeros in place of the CRCs.
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, stream: Any, start: int, length: int) -> None:
        self.stream, self.start, self.length, self.position = stream, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.length)[whence]) < 0:
            raise OSError("before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self.stream.seek(self.start + self.position)
        count = self.stream.readinto(memoryview(buffer)[: max(0, self.length - self.position)])
        self.position += count
        return count
