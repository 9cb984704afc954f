"""Find a model's files, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from ..errors import DirgeoError, explaining

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def weight_files(path_or_name: str | Path) -> list[Path]:
    """The weights and their index, if any. A missing or truncated shard is an error."""
    for name in WEIGHTS:
        if whole := find_file(path_or_name, name):
            return [_checked(whole, path_or_name, name)]
        if index := find_file(path_or_name, f"{name}.index.json"):
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise DirgeoError(f"{index} must list weight files of its own folder. Fetch it again.")
            return [index, *(_checked(find_file(path_or_name, s), path_or_name, s) for s in shards)]
    raise DirgeoError(f"{path_or_name} has no {' or '.join(WEIGHTS)}, whole or in shards.")


def find_file(path_or_name: str | Path, name: str) -> Path | None:
    found = cached_file(str(path_or_name), name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with explaining(f"{path} is not valid JSON", kinds=(ValueError,)):
        return json.loads(path.read_bytes()) if path.exists() else {}


def _checked(path: Path | None, path_or_name: str | Path, name: str) -> Path:
    if path is None:
        raise DirgeoError(f"{path_or_name} lacks {name}, which its index lists. Fetch it again.")
    if path.suffix == ".safetensors":
        with explaining(f"{path} is truncated or damaged", "Fetch it again.", (SafetensorError,)):
            safe_open(path, "pt")
    return path
