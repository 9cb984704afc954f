"""Refuse to resume a user's own script with an edit that differs from the saved edit, unless declared.

Such a script has only Megatron's flags, so the declaration is an environment variable. Its value is the
new edit. So a declaration that stays in a job's script does not hide a later change.
"""

import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import log
from ..errors import DirgeoError
from ..formats import LAYER_EDITS
from ..geometry.edit import NONE, Edit
from . import guard
from .record import ARGUMENT, recorded_edit
from .run_config import read_run_config

DECLARATION = "DIRGEO_CHANGE_EDIT"


def refuse_changed_edit(
    saved_arguments: object, folder: Path | None, current: Mapping[str, Any], num_layers: int
) -> None:
    """Compare a checkpoint with `current`, the stored form of the model's edit.

    `folder` is the iteration folder, or None for a node-local checkpoint.
    """
    stored = getattr(saved_arguments, ARGUMENT, None)
    if isinstance(stored, str):  # dirgeo 0.1 stored only a sentence if the layers had different edits
        return
    if stored and stored.get("format") == LAYER_EDITS.name:
        before = _edits_in(stored)
    elif folder:
        before = [recorded_edit(folder, read_run_config(folder), lambda: saved_arguments) or Edit(NONE)]
    else:
        before = _edits_in(stored) if stored else [Edit(NONE)]
    now = _edits_in(current)
    if _by_layer(before, num_layers) == _by_layer(now, num_layers):
        return
    old, new = _named(before), _named(now)
    if os.environ.get(DECLARATION) == new or (new == NONE and os.environ.get(guard.VARIABLE) == "1"):
        log.info(f"the edit changes from {old} to {new}, as declared")
        return
    raise DirgeoError(
        f"{folder or 'The checkpoint'} was trained with the edit {old}, and this script has {new}. A resume "
        "would continue with a different model. Pass the checkpoint's edit to add_edit, or use --finetune "
        "to start a new run from these weights. If you want the change, set this on every node:\n"
        f"export {DECLARATION}={shlex.quote(new)}"
    )


def _edits_in(stored: Mapping[str, Any]) -> list[Edit]:
    if stored.get("format") != LAYER_EDITS.name:
        return [Edit.from_dict(stored)]
    entries = LAYER_EDITS.upgrade(stored, "The checkpoint's edit")["edits"]
    return [replace(Edit.from_dict(x["edit"]), layers=x["layers"]) for x in entries if x["layers"]]


def _by_layer(edits: list[Edit], num_layers: int) -> dict[int, Edit]:
    """Return each layer's edit, in a form that can be compared.

    It ignores how the layers are written, and the scope of an edit that has no value site.
    """
    return {
        layer: replace(edit, layers="0", scope=edit.scope if edit.value_site else "head")
        for edit in edits
        if not edit.is_none
        for layer in edit.layer_indices(num_layers)
    }


def _named(edits: list[Edit]) -> str:
    return " and ".join(map(str, edits)) or NONE
