"""Read a checkpoint's edit, from `model.extra_checkpoint_metadata.dirgeo` in its run_config.yaml.

Megatron writes that file before the tracker, for every format and for asynchronous saves too, so a
checkpoint is never committed without its edit. The saved arguments repeat it as `dirgeo_edit`, which
survives where someone copies the shards alone. On a ramp only the arguments follow the steps, because an
asynchronous save writes run_config.yaml some steps later.
"""

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import DirgeoError
from ..formats import LAYER_EDITS
from ..geometry.edit import Edit
from ..geometry.ramp import Ramp
from .guard import GUARD, OPT_OUT, guard_checkpoints
from .locate import step_of
from .run_config import stored_metadata

METADATA_KEY = "dirgeo"
ARGUMENT = "dirgeo_edit"
RAMP_KEY = "dirgeo_ramp"
RAMP_ENDED = "DIRGEO_RAMP_ENDED"
"""The user's answer for a checkpoint of release 0.1 that does not say which of two edits it has."""


def recorded_ramp(run_config: dict[str, Any] | None, saved_arguments: Callable[[], object]) -> Ramp | None:
    stored = (
        stored_metadata(run_config, RAMP_KEY) if run_config else getattr(saved_arguments(), RAMP_KEY, None)
    )
    return Ramp.from_dict(stored) if stored else None


def record_in_arguments(args: Namespace, edit: Edit) -> None:
    """Record `edit` and its guard in the checkpoints that are saved with `args` from now on."""
    setattr(args, ARGUMENT, edit.to_dict())
    guard_checkpoints(args, None if edit.is_none else edit)


def recorded_edit(
    folder: Path, run_config: dict[str, Any] | None, saved_arguments: Callable[[], object]
) -> Edit | None:
    """Return the edit of an iteration folder's own step, or None if stock Megatron saved it.

    `saved_arguments` is called only on a ramp, and where run_config.yaml does not have the edit.
    """
    if ramp := recorded_ramp(run_config, saved_arguments):
        return _edit_on_ramp(ramp, folder, saved_arguments())
    if (stored := stored_metadata(run_config, METADATA_KEY)) is None:
        stored = getattr(saved_arguments(), ARGUMENT, None)
    return None if stored is None else edit_of_argument(stored, folder)


def edit_of_argument(stored: dict[str, Any] | str, folder: Path) -> Edit:
    """Return the one edit that the argument `dirgeo_edit` describes. `folder` is only for error messages."""
    try:
        # Release 0.1 stored a sentence for such a model.
        if isinstance(stored, str) or stored.get("format") == LAYER_EDITS.name:
            raise DirgeoError(
                "Its layers have different edits, or only some pipeline stages have one. dirgeo cannot "
                "export, resume or compare such a model. In a new run, use a single Edit, and select the "
                "layers with its `layers` option."
            )
        return Edit.from_dict(stored)
    except DirgeoError as error:
        raise DirgeoError(f"{folder}: {error}") from None


def _edit_on_ramp(ramp: Ramp, folder: Path, arguments: object) -> Edit:
    step = step_of(folder)
    expected = ramp.edit_at(step)
    if (stored := getattr(arguments, ARGUMENT, None)) is None:
        return expected
    held = Edit.from_dict(stored)
    if held != ramp.carrier:
        # On a NaN, Megatron saves the weights from before the step whose edit the arguments have.
        return expected if held == ramp.edit_at(step + 1) != ramp.end else held
    # Release 0.1 stored the carrier at every step. It also kept a finished ramp in place when a run's step
    # count was reset. So a step inside the ramp may have used the final edit. The guard says which was used.
    if held != ramp.end or expected == ramp.end:
        return expected
    if guard := getattr(arguments, GUARD, None):
        return ramp.end if guard == str(ramp.end) else expected
    if getattr(arguments, OPT_OUT, False) and getattr(arguments, "override_ckpt_iteration", None) is not None:
        if (has_ended := os.environ.get(RAMP_ENDED)) not in ("0", "1"):
            raise DirgeoError(
                f"The run's step count was reset, so dirgeo cannot tell whether {folder} was saved before "
                "or after the end of its ramp (the gradual change of the edit).\n"
                "Look for `dirgeo: ramp` in that run's log. If that text is there, the ramp had not ended: "
                f"set {RAMP_ENDED}=0 to use the edit {expected}. If not, set {RAMP_ENDED}=1 to use "
                f"{ramp.end}."
            )
        return ramp.end if has_ended == "1" else expected
    return expected
