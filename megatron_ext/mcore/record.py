"""Keep the edit of a user's own script in Megatron's arguments, which every checkpoint saves.

An edit changes no key, so a checkpoint without this would be exported as a stock model, and would verify.
"""

import sys

from ..checkpoints.record import ARGUMENT
from ..geometry.edit import Edit

SEVERAL = "layers with different edits, which dirgeo cannot export or resume"


def record_edit(edit: Edit) -> None:
    """Does nothing for a script that does not use `megatron.training`."""
    args = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if args is not None and not edit.is_none:
        stored = edit.to_dict()
        setattr(args, ARGUMENT, stored if getattr(args, ARGUMENT, stored) == stored else SEVERAL)
