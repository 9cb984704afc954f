"""Find a model's files, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from ..geometry.errors import DirgeoError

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
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise DirgeoError(f"{path} is not valid JSON: {error}") from None


def _checked(path: Path | None, path_or_name: str | Path, name: str) -> Path:
    if path is None:
        raise DirgeoError(f"{path_or_name} lacks {name}, which its index lists. Fetch it again.")
    if path.suffix == ".safetensors":
        try:
            safe_open(path, "pt")
        except SafetensorError as error:
            raise DirgeoError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
    return path
