"""Make the folder of a model that carries its edit."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import DirgeoError
from ..files import MODEL, amending, check_output_folder, check_writable, staged
from ..geometry.edit import Edit
from .card import inherited_from, write_card
from .carried.carried_code import ENTRY, OWN_TYPE, imported_sources, write_code
from .carried.configuration_megatron_gpt import AUTO_MAP
from .carried.guards import EDIT_KEY
from .carried.layers import POINTS_KEY, check_edit, stated_points
from .carried.modeling_dirgeo import edited_name, identity
from .layers import points_of
from .loading import check_editable, load_model, load_tokenizer, read_config
from .model_files import CONFIGS, TOKENIZER_FILES, find_file, read_json, weight_files

_REWRITTEN = ("*.py", "config.json", "tokenizer_config.json")
# What earlier releases carried, and this one does not.
_RETIRED_CODE = {"continuous_batching.py", "decoding.py", "handover.py", "peft_defaults.py"}


def attach_edit(folder: str | Path, edit: Edit) -> None:
    """Turn the folder of a stock model into one that carries `edit`. The weights are not changed.

    Args:
        folder: a local folder. Its `config.json`, and its tokenizer if it has one, must be there already.
        edit: what the model will apply when it is loaded. `none` changes nothing.

    Raises:
        DirgeoError: if the model already has an edit, or cannot have this one.
    """
    if edit.is_none:
        return
    folder = Path(folder).absolute()  # never the name of a model on the Hub
    with amending(folder, *_REWRITTEN):
        _attach(folder, *_edited_config(folder, edit))


def _edited_config(path_or_name: str | Path, edit: Edit) -> tuple[str, dict[str, Any]]:
    """Return the stock model type, and the entries that `edit` adds to the config.

    A model of an unknown family is loaded, to find its edit points.
    """
    config = check_editable(path_or_name, edit)
    if edit.is_none:
        return config.model_type, {}
    architecture = edited_name(config.model_type)
    entries = {**identity(config.model_type), "architectures": [architecture], EDIT_KEY: edit.to_dict()}
    if stated_points(config) is None:
        points = points_of(load_model(path_or_name))
        check_edit(config, edit, points)
        entries[POINTS_KEY] = points.to_dict()
    return config.model_type, entries


def _attach(folder: Path, model_type: str, entries: dict[str, Any]) -> None:
    _name_tokenizer_class(folder)
    write_code(folder, model_type)
    _update_json(folder / "config.json", entries)


def attach_own_code(folder: Path) -> None:
    """Write the code of an unedited Megatron GPT model into its folder. Do nothing for any other model."""
    if (stored := read_json(folder / "config.json")).get("model_type") == OWN_TYPE:
        write_code(folder, OWN_TYPE, is_edited=False)
        _update_json(folder / "config.json", {"auto_map": AUTO_MAP | stored.get("auto_map", {})})


def refresh_code(folder: str | Path) -> Edit:
    """Replace the code that an edited model carries with this release's code, and return its edit.

    Args:
        folder: a local folder. Its weights, its tokenizer and its edit are not changed.

    Raises:
        DirgeoError: if the folder holds a stock model, or cannot be written.
    """
    folder = Path(folder).absolute()
    config, edit = read_config(folder)
    if edit.is_none and config.model_type != OWN_TYPE:
        raise DirgeoError(
            f"{folder} is a stock model, so its folder has no dirgeo code to update. To add an edit, run "
            "`dirgeo edit`."
        )
    check_writable(folder / "config.json")
    with amending(folder, *_REWRITTEN):
        if edit.is_none:
            attach_own_code(folder)
        else:
            _refresh_edit_code(folder, config.model_type)
    return edit


def _refresh_edit_code(folder: Path, model_type: str) -> None:
    retired = _RETIRED_CODE & imported_sources(folder / f"{ENTRY}.py").keys()
    write_code(folder, model_type)
    for name in retired:
        (folder / name).unlink()
    # The stored auto_map may list the user's own classes beside ours.
    auto_map = identity(model_type)["auto_map"] | read_json(folder / "config.json").get("auto_map", {})
    _update_json(folder / "config.json", {**identity(model_type), "auto_map": auto_map})


def link_with_own_code(path_or_name: str | Path, folder: Path, edit: Edit) -> None:
    """Fill an empty folder with links to a model's weights, and with the installed code for its edit.

    Another program can then safely trust that folder. `edit` is for a stock model, or `none`.
    """
    for source in weight_files(path_or_name):
        (folder / source.name).symlink_to(source.absolute())
    for config in filter(None, (find_file(path_or_name, name) for name in CONFIGS)):
        entries = {key: value for key, value in read_json(config).items() if key != "auto_map"}
        (folder / config.name).write_text(json.dumps(entries))
    load_tokenizer(path_or_name).save_pretrained(folder)
    if read_config(folder)[1].is_none:
        attach_own_code(folder)
        attach_edit(folder, edit)
    else:
        refresh_code(folder)


def save_edited(
    path_or_name: str | Path,
    out: str | Path,
    edit: Edit,
    overwrite: bool = False,
    track: Callable[[list[Path]], Iterable[Path]] = iter,
) -> None:
    """Copy a stock model to a new folder and attach `edit`, as `dirgeo edit` does.

    Args:
        path_or_name: a folder or a Hub name. The weights are copied file by file, and not loaded.
        out: the folder to write.
        edit: what the copy will apply when it is loaded.
        overwrite: replace an earlier output, if dirgeo wrote every file in it.
        track: wraps the list of files, to show progress.

    Raises:
        DirgeoError: if the model cannot be read or cannot have this edit, or `out` cannot be written.
    """
    out = Path(out)
    check_output_folder(out, overwrite, MODEL, [path_or_name])
    model_type, entries = _edited_config(path_or_name, edit)
    sources = weight_files(path_or_name)
    sources += filter(None, (find_file(path_or_name, name) for name in (*CONFIGS, "LICENSE")))
    tokenizer = load_tokenizer(path_or_name) if has_tokenizer(path_or_name) else None
    with staged(out, overwrite) as draft:
        draft.mkdir()
        for source in track(sources):
            shutil.copyfile(source, draft / source.name)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        attach_own_code(draft)
        if not edit.is_none:
            _attach(draft, model_type, entries)
            about = f"Made by dirgeo {__version__} from a stock model, whose weights are unchanged."
            write_card(draft, f"Edited {model_type} model", about, edit, inherited_from(path_or_name))


def has_tokenizer(path_or_name: str | Path) -> bool:
    return any(find_file(path_or_name, name) for name in TOKENIZER_FILES)


def _name_tokenizer_class(folder: Path) -> None:
    """Write the tokenizer's class into tokenizer_config.json, if it is missing there.

    Otherwise transformers derives the class from `model_type`, which is about to change.
    """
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
