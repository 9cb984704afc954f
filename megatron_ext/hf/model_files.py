"""Find a model's files, in a folder or on the Hub, and identify the tensors in them."""

import json
import re
import zipfile
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from ..errors import DirgeoError, explaining

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_SETS = tuple(name + ending for name in WEIGHTS for ending in ("", ".index.json"))
"""In the order in which transformers looks for them."""
ADAPTER = "adapter_config.json"
CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tiktoken.model",
    "vocab.json",
    "vocab.txt",
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
COMPILED = "_orig_mod."
"""What `torch.compile` puts into the names of the module that it wraps."""
# Constants that older releases of transformers saved among the weights.
_BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
_PREDICTION_LAYER = re.compile(r"(.*\.\d+\.)(eh_proj|enorm|hnorm)\.weight|((model\.)?mtp\.).*")
# A pattern in the name of an unread tensor -> the remedy.
_UNREAD = {
    r"scale_inv|[._]scales?$|qweight|qzeros|weight_packed|absmax": (
        "That tensor belongs to quantized weights, which need it. Restore the model's "
        "quantization_config in config.json"
    ),
    r"lora_|base_layer|adapter": (
        "That tensor belongs to an adapter. Call merge_and_unload(), and save the result"
    ),
    r"\.\d+\.": "config.json describes another model. Check its num_hidden_layers, biases and experts",
    "": "If that tensor belongs to another head, load the model with AutoModelForCausalLM and save it again",
}


def weight_files(path_or_name: str | Path) -> list[Path]:
    """Return the weights and their index, if any.

    A missing or truncated shard is an error. So is a second set of weights that differs from the first.
    """
    for name in _WEIGHT_SETS:
        if files := _weight_set(path_or_name, name):
            if Path(path_or_name).is_dir():  # on the Hub, a second set would have to be downloaded
                _refuse_other_weights(Path(path_or_name), files)
            return files
    raise DirgeoError(f"{path_or_name} has no {' or '.join(WEIGHTS)}, neither as one file nor in shards.")


def defining_files(path_or_name: str | Path) -> list[Path]:
    """Return the files that decide what a model computes from a text."""
    names = *CONFIGS, *TOKENIZER_FILES, *_TOKENIZER_SETTINGS
    return [*weight_files(path_or_name), *filter(None, (find_file(path_or_name, name) for name in names))]


def _weight_set(path_or_name: str | Path, name: str) -> list[Path]:
    if (found := find_file(path_or_name, name)) is None:
        return []
    if not name.endswith(".json"):
        return [_checked(found, path_or_name, name)]
    shards = sorted(set(read_json(found).get("weight_map", {}).values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise DirgeoError(
            f"{found} lists no weight files, or lists one outside its own folder. Download it again."
        )
    return [found, *(_checked(find_file(path_or_name, shard), path_or_name, shard) for shard in shards)]


def _refuse_other_weights(folder: Path, files: list[Path]) -> None:
    """Refuse a folder that also holds an adapter, or a second and different set of weights.

    A second save into a folder can leave the files of the first save, and transformers may prefer those
    files.
    """
    if (folder / ADAPTER).exists():
        raise DirgeoError(
            f"{folder} holds an adapter beside its weights, and only some tools would apply it. Call "
            "merge_and_unload() and save the result, or move the adapter's files to a separate folder."
        )
    for name in (name for name in _WEIGHT_SETS if name != files[0].name):
        with suppress(DirgeoError):  # skip an index without its shards, and a Git LFS pointer
            other = _weight_set(folder, name)
            if other and _differ(_stamped(files), _stamped(other)):
                break
    else:
        return
    raise DirgeoError(
        f"{folder} holds two different sets of weights, {files[0].name} and {name}. "
        "Delete the one that is out of date."
    )


def _stamped(files: list[Path]) -> tuple[tuple[Path, int], ...]:
    return tuple((path.absolute(), path.stat().st_ctime_ns) for path in files if path.suffix != ".json")


@cache
def _differ(*sets: tuple[tuple[Path, int], ...]) -> bool:
    """Return whether two sets of weight files hold different weights.

    Many published models have the same weights in both formats, sometimes with tied weights stored twice.
    """
    first, second = ({k: x for path, _ in files for k, x in _mapped(path).items()} for files in sets)
    shared = first.keys() & second.keys()
    own = {name for name in first.keys() ^ second.keys() if not _BUFFERS.fullmatch(name)}
    return len(own) > 1 or not shared or not all(_is_same(first[name], second[name]) for name in shared)


def _is_same(first: Tensor, second: Tensor) -> bool:
    coarser = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(first.to(coarser), second.to(coarser))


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
    """Pick the tensors of multi-token prediction layers by name, since a config may miscount such layers."""
    starts = tuple(found[1] or found[3] for name in names if (found := _PREDICTION_LAYER.fullmatch(name)))
    return {name for name in names if name.startswith(starts)}


def refuse_unread(path_or_name: str | Path, names: Collection[str]) -> None:
    """Refuse a model with these unused tensors, unless they cannot affect the next token."""
    if unread := sorted(
        name for name in {*names} - of_prediction_layers(names) if not _BUFFERS.fullmatch(name)
    ):
        name, remedy = next((x, text) for sign, text in _UNREAD.items() for x in unread if re.search(sign, x))
        raise DirgeoError(
            f"{path_or_name} has tensors that the model would not load ({len(unread)} in all), such as "
            f"{name}. {remedy}."
        )


def find_file(path_or_name: str | Path, name: str) -> Path | None:
    found = cached_file(str(path_or_name), name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file. Return an empty dict if the file does not exist."""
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
    except Exception as error:  # torch.load raises many kinds of error for a damaged file
        raise DirgeoError(
            f"{path} is damaged, or holds objects other than tensors ({type(error).__name__}). "
            "Fetch it again."
        ) from None
