"""Check, in a user's own script, that a resume keeps the checkpoint's edit."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from ..checkpoints.edit_change import refuse_changed_edit
from ..checkpoints.guard import megatron_arguments
from ..checkpoints.record import ARGUMENT


def check_each_resume(record_edit_of: Callable[[list[Any]], None]) -> None:
    """Check the edit whenever Megatron resumes from a checkpoint.

    `record_edit_of` puts the edit of a model's chunks into the arguments. A script may have several models.
    """
    from ..compat.fixes.resumes import on_each_resume  # a script without arguments never imports it

    on_each_resume(record_edit_of, _check)


def _check(saved_arguments: object, folder: Path | None) -> None:
    # A checkpoint has the first stage's arguments, and a script may edit the layers of one stage alone.
    if (args := megatron_arguments()) and parallel_state.get_pipeline_model_parallel_rank() == 0:
        refuse_changed_edit(saved_arguments, folder, getattr(args, ARGUMENT), args.num_layers)
