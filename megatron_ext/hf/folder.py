"""Make the folder of a model that carries its edit."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import DirgeoError
from ..files import MODEL, check_output_folder, staged
from ..geometry.edit import Edit
from .carried_code import write_code
from .loading import check_editable, load_tokenizer
from .model_files import find_file, read_json, weight_files
from .modeling_dirgeo import EDIT_KEY, identity, stock_names

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tiktoken.model",
    "vocab.json",
    "vocab.txt",
)
CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")


def attach_edit(folder: str | Path, edit: Edit) -> None:
    """Turn the folder of a stock model into one that carries `edit`. The weights are not touched.

    Call it last, once `config.json` and the tokenizer, if there is one, are in place.
    """
    if edit.is_none:
        return
    folder = Path(folder).absolute()  # never the name of a model on the Hub
    model_type = check_editable(folder, edit).model_type
    _name_tokenizer_class(folder)
    write_code(folder)
    architecture = "Dirgeo" + stock_names(model_type)["AutoModelForCausalLM"]
    entries = {**identity(model_type), "architectures": [architecture], EDIT_KEY: edit.to_dict()}
    _update_json(folder / "config.json", entries)


def save_edited(
    path_or_name: str | Path,
    out: str | Path,
    edit: Edit,
    overwrite: bool = False,
    track: Callable[[list[Path]], Iterable[Path]] = iter,
) -> None:
    """Copy a stock model to `out`, file by file, and attach `edit`. `track` wraps the list of files."""
    out = Path(out)
    check_output_folder(out, overwrite, MODEL, [path_or_name])
    check_editable(path_or_name, edit)
    sources = weight_files(path_or_name)
    sources += filter(None, (find_file(path_or_name, name) for name in (*CONFIGS, "LICENSE")))
    tokenizer = load_tokenizer(path_or_name) if has_tokenizer(path_or_name) else None
    with staged(out, overwrite) as draft:
        draft.mkdir()
        for source in track(sources):
            shutil.copyfile(source, draft / source.name)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        attach_edit(draft, edit)


def has_tokenizer(path_or_name: str | Path) -> bool:
    return any(find_file(path_or_name, name) for name in TOKENIZER_FILES)


def _name_tokenizer_class(folder: Path) -> None:
    """Files that name no tokenizer class leave it to the `model_type`, which is about to change."""
    settings = folder / "tokenizer_config.json"
    if not read_json(settings).get("tokenizer_class"):
        with suppress(DirgeoError):
            _update_json(settings, {"tokenizer_class": type(load_tokenizer(folder)).__name__})


def _update_json(path: Path, entries: dict[str, Any]) -> None:
    text = json.dumps(read_json(path) | entries, indent=2, sort_keys=True) + "\n"
    if path.is_symlink():  # into the Hub's cache, where other models share the file
        path.unlink()
    with staged(path, overwrite=True) as draft:
        draft.write_text(text)
