"""Write a torch_dist checkpoint one layer's weight at a time. Megatron's saver needs the whole model."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ...checkpoints.metadata import COMMON_ENTRY, FORMAT_FILE, INDEX
from .keys import Place

SHARD_BYTES = 5 * 10**9


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.shard = folder, 0
        self.entries: dict[str, Any] = {}
        self.storage: dict[dcp.MetadataIndex, _StorageInfo] = {}

    def add_tensor(self, place: Place, tensor: Tensor) -> None:
        piece = dcp.ChunkStorageMetadata(
            offsets=torch.Size((*place.position, *[0] * tensor.dim())),
            sizes=torch.Size((*[1] * len(place.stack), *tensor.shape)),
        )
        size = torch.Size((*place.stack, *tensor.shape))
        entry = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), size, [])
        self.entries.setdefault(place.key, entry).chunks.append(piece)
        # torch.save writes all of a view's storage.
        alone = tensor.clone(memory_format=torch.contiguous_format)
        self._append(dcp.MetadataIndex(place.key, piece.offsets), alone.view(piece.sizes))

    def add_object(self, key: str, value: object) -> None:
        self.entries[key] = dcp.BytesStorageMetadata()
        self._append(dcp.MetadataIndex(key), [value])

    def finish(self, common_state: dict[str, Any]) -> None:
        self.add_object(COMMON_ENTRY, common_state)
        index = dcp.Metadata(self.entries, storage_data=self.storage)
        (self.folder / INDEX).write_bytes(pickle.dumps(index))
        backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        (self.folder / FORMAT_FILE).write_text(json.dumps(backend))

    def _append(self, index: dcp.MetadataIndex, value: object) -> None:
        name = f"__0_{self.shard}.distcp"
        with (self.folder / name).open("ab") as stream:
            start = stream.tell()
            torch.save(value, stream)
            self.storage[index] = _StorageInfo(name, start, stream.tell() - start)
            self.shard += stream.tell() >= SHARD_BYTES
