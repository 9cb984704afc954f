"""Stop a program that would load an edited checkpoint and run it without the edit.

An edit changes no tensor key, so plain Megatron would notice nothing. The saved arguments therefore hold an
object that can be unpickled only where dirgeo is installed and an edit is in use. Megatron reads the
arguments at every load, in every format, before it copies a weight.

Checkpoints refer to this module and `this_checkpoint_needs_its_dirgeo_edit`, so neither may move.
"""

import os
import sys
from argparse import Namespace
from typing import Any

import torch

GUARD = "dirgeo_guard"
OPT_OUT = "dirgeo_allow_stock_load"
VARIABLE = OPT_OUT.upper()

_is_admitted = False


class Guard(str):
    """The edit, in words. It is text so that Megatron's logs and trackers can show it as any argument."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return this_checkpoint_needs_its_dirgeo_edit, (str(self),)


def this_checkpoint_needs_its_dirgeo_edit(edit: str) -> Guard:
    """Is called when an edited checkpoint is unpickled, and stops a program that would drop the edit.

    Its name is all that torch shows when it refuses a checkpoint of `--ckpt-format torch`.
    """
    # --use-checkpoint-args reads before a script has built its spec. The weights' load comes here again.
    if not (_is_admitted or _is_reading_flags() or os.environ.get(VARIABLE) == "1"):
        # Megatron turns an Exception from a checkpoint of --ckpt-format torch into exit status 0.
        stop = RuntimeError if megatron_arguments() is None else SystemExit
        raise stop(
            f"dirgeo: this checkpoint was trained with {edit}, and this program would run it without that "
            "edit. Load it with pretrain_gpt_dirgeo.py, or call add_edit on your layer spec. To drop the "
            f"edit on purpose, set {VARIABLE}=1."
        )
    return Guard(edit)


def _is_reading_flags() -> bool:
    """Tell whether Megatron's loader runs before the arguments are registered. It loads no weights then."""
    loader = sys.modules.get("megatron.training.checkpointing")
    return megatron_arguments() is None and getattr(loader, "_LOADED_ITERATION", None) is not None


def megatron_arguments() -> Namespace | None:
    """Return the arguments that this process has registered with Megatron, without importing it."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def admit_edited_checkpoints() -> None:
    """Declare that this process applies an edit. `edit_change` checks that it is the saved edit."""
    global _is_admitted
    _is_admitted = True


def guard_checkpoints(args: Namespace, edit: object | None) -> None:
    """Guard the checkpoints that are saved with `args` from now on. With None, stop guarding them."""
    if edit is None or getattr(args, OPT_OUT, False):
        vars(args).pop(GUARD, None)
    else:
        setattr(args, GUARD, Guard(edit))


torch.serialization.add_safe_globals([this_checkpoint_needs_its_dirgeo_edit])
