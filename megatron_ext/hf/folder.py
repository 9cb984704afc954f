"""Make the folder of a model that carries its edit."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ..files import refuse_existing, staged
from ..geometry.edit import Edit
from ..geometry.errors import DirgeoError
from .carried_code import write_code
from .families import check_edit
from .loading import load_tokenizer, read_config
from .modeling_dirgeo import EDIT_KEY, identity, stock_names

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
COMPANIONS = ("generation_config.json", "preprocessor_config.json", "processor_config.json", "LICENSE")


def attach_edit(folder: Path, edit: Edit) -> None:
    """Turn the folder of a stock model into one that carries `edit`. The weights are not touched.

    Call it last, once `config.json` and the tokenizer, if there is one, are in place.
    """
    if edit.is_none:
        return
    folder = Path(folder).absolute()  # never the name of a model on the Hub
    model_type = _editable_type(folder, edit)
    _name_tokenizer_class(folder)
    write_code(folder)
    architecture = "Dirgeo" + stock_names(model_type)["AutoModelForCausalLM"]
    entries = {**identity(model_type), "architectures": [architecture], EDIT_KEY: edit.to_dict()}
    _update_json(folder / "config.json", entries)


def save_edited(
    path_or_name: str | Path,
    out: Path,
    edit: Edit,
    overwrite: bool = False,
    track: Callable[[list[str]], Iterable[str]] = iter,
) -> None:
    """Copy a stock model to `out`, file by file, and attach `edit`. `track` wraps the list of files."""
    refuse_existing(out, overwrite)
    if Path(path_or_name).exists() and Path(path_or_name).resolve().is_relative_to(out.resolve()):
        raise DirgeoError(f"Replacing {out} would delete the model {path_or_name}. Choose another output.")
    _editable_type(path_or_name, edit)
    names = ["config.json", *_weight_files(path_or_name)]
    names += [name for name in COMPANIONS if _find(path_or_name, name)]
    with staged(out, overwrite) as draft:
        draft.mkdir()
        for name in track(names):
            if not (source := _find(path_or_name, name)):
                raise DirgeoError(f"{path_or_name} lacks {name}, which its index lists. Fetch it again.")
            shutil.copyfile(source, draft / name)
        with suppress(DirgeoError):  # a model may have none
            load_tokenizer(path_or_name).save_pretrained(draft)
        attach_edit(draft, edit)


def _editable_type(path_or_name: str | Path, edit: Edit) -> str:
    config, present = read_config(path_or_name)
    if not present.is_none:
        raise DirgeoError(
            f"{path_or_name} already has the edit {present}, and edits do not stack. "
            "Start from the unedited model."
        )
    check_edit(config, edit)
    return config.model_type


def _name_tokenizer_class(folder: Path) -> None:
    """Files that name no tokenizer class leave it to the `model_type`, which is about to change."""
    settings = folder / "tokenizer_config.json"
    if not _read_json(settings).get("tokenizer_class"):
        with suppress(DirgeoError):
            _update_json(settings, {"tokenizer_class": type(load_tokenizer(folder)).__name__})


def _weight_files(path_or_name: str | Path) -> list[str]:
    for name in WEIGHTS:
        if _find(path_or_name, name):
            return [name]
        if index := _find(path_or_name, f"{name}.index.json"):
            shards = sorted(set(_read_json(index).get("weight_map", {}).values()))
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise DirgeoError(f"{index} must list weight files of its own folder. Fetch it again.")
            return [f"{name}.index.json", *shards]
    raise DirgeoError(f"{path_or_name} has no {' or '.join(WEIGHTS)}, whole or in shards.")


def _find(path_or_name: str | Path, name: str) -> Path | None:
    found = cached_file(str(path_or_name), name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise DirgeoError(f"{path} is not valid JSON: {error}") from None


def _update_json(path: Path, entries: dict[str, Any]) -> None:
    text = json.dumps(_read_json(path) | entries, indent=2, sort_keys=True) + "\n"
    if path.is_symlink():  # into the Hub's cache, where other models share the file
        path.unlink()
    with staged(path, overwrite=True) as draft:
        draft.write_text(text)
