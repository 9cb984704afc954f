"""Read a checkpoint's index and saved arguments, without running the pickles that hold them.

A name outside the allow-list is never imported: it becomes a `Placeholder`. Refusing it instead would reject
valid checkpoints, whose arguments hold Megatron's enums and whatever a user's script put there.
"""

import io
import json
import pickle
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from ..errors import DirgeoError
from .guard import Guard, this_checkpoint_needs_its_dirgeo_edit

INDEX = ".metadata"
FORMAT_FILE = "metadata.json"
COMMON_FILE = "common.pt"  # where older releases kept what is now the entry below
COMMON_ENTRY = "common_state/shard_0_1"
RANK_FILE = "model_optim_rng.pt"  # of --ckpt-format torch, which has no index

_PLAIN_DATA = (
    *(Namespace, SimpleNamespace, OrderedDict, set, frozenset, slice, PurePosixPath, torch.Size),
    *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, filesystem._StorageInfo),
    *(metadata.TensorStorageMetadata, metadata.ChunkStorageMetadata, metadata.BytesStorageMetadata),
    *(metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
)
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(kind.__module__, kind.__name__): kind for kind in _PLAIN_DATA},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{(module, "PosixPath"): PurePosixPath for module in ("pathlib", "pathlib._local")},
    **{("__builtin__", kind.__name__): kind for kind in (set, frozenset)},  # torch.save's protocol 2
    (Guard.__module__, this_checkpoint_needs_its_dirgeo_edit.__name__): Guard,
}


class Placeholder:
    """Replaces an object outside the allow-list, and ignores whatever a pickle does to it."""

    origin = "tensor data"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        return self

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.origin}>"


def is_placeholder(value: object) -> bool:
    """Return whether `value` is a placeholder. A pickled function or class becomes a placeholder class."""
    return issubclass(value if isinstance(value, type) else type(value), Placeholder)


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return _ALLOWED[module, name]
        return type(name, (Placeholder,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Placeholder:
        return Placeholder()


def damaged(path: Path, fault: str) -> DirgeoError:
    return DirgeoError(f"{path} {fault}. Copy it again from its source, or use an earlier iteration.")


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Open a checkpoint's file, and report any failure to decode it as damage."""
    if not path.is_file():
        raise damaged(path, "is missing")
    with path.open("rb") as stream:
        try:
            yield stream
        except (DirgeoError, MemoryError):
            raise
        except Exception as error:  # pickle, zipfile and torch.load have no one error for bad bytes
            raise damaged(path, f"is truncated or damaged ({type(error).__name__})") from None


def read_index(folder: Path) -> metadata.Metadata:
    """Which entries an iteration folder holds, and where each piece of them lies."""
    with reading(folder / INDEX) as stream:
        index = _AllowListUnpickler(stream).load()
        if not (isinstance(index, metadata.Metadata) and isinstance(index.storage_data, dict)):
            raise TypeError
    return index


def read_common_state(folder: Path, index: metadata.Metadata) -> dict[str, Any]:
    """What Megatron saves beside the tensors: `args`, `iteration` and so on. Empty if there is none."""
    if (folder / COMMON_FILE).exists():
        with reading(folder / COMMON_FILE) as stream:
            return dict(_read_torch_archive(stream))
    if _has_common_entry(index):
        return dict(_read_entry(folder, index, COMMON_ENTRY)[0])
    # Under Megatron-FSDP each has an entry of its own.
    return {
        key: _read_entry(folder, index, key)
        for key in ("args", "iteration")
        if key in index.state_dict_metadata
    }


def _read_entry(folder: Path, index: metadata.Metadata, key: str) -> Any:
    place = index.storage_data[metadata.MetadataIndex(key)]
    with reading(folder / place.relative_path) as stream:
        stream.seek(place.offset)
        return _read_torch_archive(io.BytesIO(stream.read(place.length)))


def saved_state(folder: Path) -> dict[str, Any]:
    """Read the common state of an iteration folder in any format. Tensors in it are placeholders."""
    if (folder / INDEX).exists():
        return read_common_state(folder, read_index(folder))
    if files := sorted(folder.glob(f"mp_rank_*/{RANK_FILE}")):
        with reading(files[0]) as stream:
            return dict(_read_torch_archive(stream))
    return {}


def saved_arguments(folder: Path) -> Namespace | None:
    """The arguments of the run that saved an iteration folder; None if it kept none."""
    return arguments_in(saved_state(folder))


def arguments_in(common_state: dict[str, Any]) -> Namespace | None:
    arguments = common_state.get("args")
    return Namespace(**vars(arguments)) if isinstance(arguments, Namespace | SimpleNamespace) else None


def _read_torch_archive(stream: IO[bytes]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _AllowListUnpickler(io.BytesIO(archive.read(name))).load()


def check_shards(folder: Path) -> None:
    """Raise an error if a file of an iteration folder is missing or truncated. It reads no tensor."""
    if not (folder / INDEX).exists() and (rank_folders := sorted(folder.glob("mp_rank_*"))):
        # --ckpt-format torch has no index. Each file is a zip archive, whose directory comes last.
        for rank_folder in rank_folders:
            for path in sorted({rank_folder / RANK_FILE, *rank_folder.glob("*.pt")}):
                with reading(path) as stream:
                    zipfile.ZipFile(stream).close()
        return
    check_indexed_files(folder, read_index(folder))


def check_indexed_files(folder: Path, index: metadata.Metadata) -> None:
    ends: dict[str, int] = {}
    for place in index.storage_data.values():
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    for name, end in sorted(ends.items()):
        if not (path := folder / name).is_file():
            raise damaged(path, "is missing")
        if (size := path.stat().st_size) < end:
            raise damaged(path, f"is truncated: it has {size:,} of {end:,} bytes")
    # Of the formats that have an index, only torch_dist has common state and a file that states the format.
    if (folder / FORMAT_FILE).exists() or (folder / COMMON_FILE).exists() or _has_common_entry(index):
        with reading(folder / FORMAT_FILE) as stream:
            json.load(stream)
        if not _has_common_entry(index):
            with reading(folder / COMMON_FILE) as stream:
                zipfile.ZipFile(stream).close()


def _has_common_entry(index: metadata.Metadata) -> bool:
    return COMMON_ENTRY in index.state_dict_metadata
