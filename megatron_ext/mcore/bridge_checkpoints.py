"""Keep the edit in the checkpoints of Megatron-Bridge, and stop Bridge where it would drop it."""

import os
import shlex
import sys
from argparse import Namespace
from functools import cache
from pathlib import Path
from typing import Any

from ..checkpoints.edit_change import refuse_changed_edit
from ..checkpoints.guard import VARIABLE, guard_checkpoints
from ..checkpoints.locate import iteration_folder, tracked_folder
from ..checkpoints.metadata import saved_arguments
from ..checkpoints.record import ARGUMENT
from ..errors import DirgeoError
from .record import notes_of, stored_form


def guard_bridge_checkpoints() -> None:
    """Install the hooks for Bridge's checkpoints. Do nothing in a process that does not use Bridge."""
    if "megatron.bridge" in sys.modules:
        _install()


@cache
def _install() -> None:
    from ..compat.fixes.bridge import hook_into_bridge_checkpoints

    hook_into_bridge_checkpoints(_saved_edit, _check_resume, _check_loaded, _refuse_stock_export)


def _saved_edit(chunks: list[Any]) -> dict[str, Any]:
    """Return the entries that record the edit and its guard in a checkpoint.

    Bridge saves no arguments, so these two go where Megatron's checkpoints have them.
    """
    if not (notes := _edited(chunks)):
        return {}
    arguments = Namespace(**{ARGUMENT: stored_form(notes)})
    guard_checkpoints(arguments, notes[-1].edit)
    return {"args": arguments}


def _check_resume(chunks: list[Any], checkpoint: Any) -> None:
    if not (notes := notes_of(chunks)) or checkpoint.finetune or not checkpoint.load:
        return
    root, step = Path(checkpoint.load), checkpoint.ckpt_step
    if (folder := tracked_folder(root) if step is None else iteration_folder(root, step)) and folder.is_dir():
        current = stored_form(_edited(chunks))
        refuse_changed_edit(saved_arguments(folder), folder, current, notes[0].config.num_layers)


def _check_loaded(chunks: list[Any], folder: str) -> None:
    """Refuse to load an edited checkpoint into an unedited model.

    Bridge builds a saved model from its config, which does not have the edit.
    """
    is_edited = hasattr(saved_arguments(Path(folder)), ARGUMENT)
    if is_edited and not _edited(chunks) and os.environ.get(VARIABLE) != "1":
        raise DirgeoError(
            f"{folder} was trained with an edit, but Bridge built the model without it. For Hugging Face, "
            f"run `dirgeo export {shlex.quote(str(folder))} OUT`. For Megatron, get the config from "
            "Bridge's `load_model_config`, call `edit_recipe` on it, and pass it to `build_and_load_model`."
        )


def _refuse_stock_export(chunks: list[Any]) -> None:
    if notes := _edited(chunks):
        raise DirgeoError(
            f"Bridge would export this model without {notes[-1].edit}. Save a checkpoint, and run "
            "`dirgeo export CHECKPOINT OUT`."
        )


def _edited(chunks: list[Any]) -> list[Any]:
    return [note for note in notes_of(chunks) if not note.edit.is_none]
