"""Find a model's files, in a folder or on the Hub, and tell what the tensors in them are."""

import json
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from ..errors import DirgeoError, explaining

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
COMPILED = "_orig_mod."
"""What `torch.compile` puts into the names of the module that it wraps."""
# Constants that older releases of transformers saved among the weights.
_BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
_PREDICTION_LAYER = re.compile(r"(.*\.\d+\.)(eh_proj|enorm|hnorm)\.weight|((model\.)?mtp\.).*")
# What the name of an unread tensor tells -> the remedy.
_UNREAD = {
    r"scale_inv|[._]scales?$|qweight|qzeros|weight_packed|absmax": (
        "It belongs to quantized weights, which are wrong without it. "
        "Put the model's own quantization_config into config.json"
    ),
    r"lora_|base_layer|adapter": "It belongs to an adapter. Call merge_and_unload(), and save the result",
    r"\.\d+\.": "config.json describes another model. Check its num_hidden_layers, biases and experts",
    "": "If it is another head, load the model with AutoModelForCausalLM and save that",
}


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


def mapped_tensors(path_or_name: str | Path) -> dict[str, Tensor]:
    """Return every stored tensor, from files that are mapped and not loaded."""
    files = (path for path in weight_files(path_or_name) if path.suffix != ".json")
    return {name: tensor for path in files for name, tensor in _mapped(path).items()}


def tensor_names(path_or_name: str | Path) -> list[str]:
    first = weight_files(path_or_name)[0]
    if first.suffix == ".json":
        return list(read_json(first)["weight_map"])
    return list(safe_open(first, "pt").keys() if first.suffix == ".safetensors" else _mapped(first))


def of_prediction_layers(names: Collection[str]) -> set[str]:
    """Pick the tensors of multi-token prediction, by what such a layer holds: a config may miscount them."""
    starts = tuple(found[1] or found[3] for name in names if (found := _PREDICTION_LAYER.fullmatch(name)))
    return {name for name in names if name.startswith(starts)}


def refuse_unread(path_or_name: str | Path, names: Collection[str]) -> None:
    """Refuse a model that has these tensors left over, unless the next token cannot depend on them."""
    if unread := sorted(
        name for name in {*names} - of_prediction_layers(names) if not _BUFFERS.fullmatch(name)
    ):
        name, remedy = next((x, text) for sign, text in _UNREAD.items() for x in unread if re.search(sign, x))
        raise DirgeoError(
            f"{path_or_name} has the tensor {name} ({len(unread)} unknown in all), which the model would "
            f"leave unread. {remedy}."
        )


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


def _mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # torch.load has no one error for a damaged file
        raise DirgeoError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Fetch it again."
        ) from None
