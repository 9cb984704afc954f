"""Find the checkpoint that a run starts from."""

from argparse import Namespace
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...checkpoints.locate import how_to_track, iteration_folder, saved_iterations, tracked_folder
from ...checkpoints.metadata import saved_arguments
from ...checkpoints.origin import Origin, recorded_origin
from ...checkpoints.record import read_run_config, recorded_edit, recorded_ramp
from ...errors import DirgeoError
from ...geometry.edit import Edit
from ...geometry.ramp import Ramp
from .first_save import UNSAVED_MARKER


@dataclass(frozen=True)
class Start:
    folder: Path
    edit: Edit | None
    """None where stock Megatron saved the checkpoint."""
    finetune: bool
    run_config: dict[str, Any] | None
    origin: Origin | None = None
    ramp: Ramp | None = None


def find_start(args: Namespace) -> Start | None:
    """The checkpoint that Megatron will load. Where it would fall back on random weights unasked, refuse."""
    if any("://" in path for path in (args.load or "", args.pretrained_checkpoint or "")):
        raise DirgeoError(
            "The edit cannot be read back from object storage. Copy the checkpoint to a folder."
        )
    finetune = args.finetune or args.freeze_all_layers
    # Megatron turns to the pretrained weights whenever --load has no persistent checkpoint.
    pretrained = args.pretrained_checkpoint and not (args.load and tracked_folder(Path(args.load)))
    folder = _find(Path(args.load), args) if args.load and not (pretrained and args.ckpt_step) else None
    if pretrained and folder is not None:
        raise DirgeoError(
            f"Megatron would ignore {folder} and start again from --pretrained-checkpoint. Drop that flag."
        )
    if pretrained:
        folder, finetune = _find(Path(args.pretrained_checkpoint), args), True
        if folder is None:
            raise DirgeoError(f"--pretrained-checkpoint {args.pretrained_checkpoint} holds no checkpoint.")
    if folder is not None:
        run_config = read_run_config(folder)
        arguments = cache(partial(saved_arguments, folder))
        edit = recorded_edit(folder, run_config, arguments)
        records = recorded_origin(run_config, arguments), recorded_ramp(run_config, arguments)
        return Start(folder, edit, finetune, run_config, *records)
    # Loading from the folder that the job saves to is how it resumes itself, and is empty the first time.
    if args.load and (finetune or not args.save or Path(args.load).resolve() != Path(args.save).resolve()):
        raise DirgeoError(
            f"--load {args.load} holds no checkpoint. Give the folder that contains iter_*, or drop --load "
            "to start from random weights."
        )
    return None


def _find(root: Path, args: Namespace) -> Path | None:
    if args.ckpt_step:
        if not (folder := iteration_folder(root, args.ckpt_step)).is_dir():
            raise DirgeoError(f"--ckpt-step {args.ckpt_step}: {folder} does not exist.")
        return folder
    roots = [root]
    if args.non_persistent_ckpt_type == "global":
        roots.append(Path(args.non_persistent_global_ckpt_dir or root / "non_persistent"))
    if found := [folder for folder in map(tracked_folder, roots) if folder is not None]:
        return max(found, key=lambda folder: folder.name)
    if saved_iterations(root) and not (root / UNSAVED_MARKER).exists():
        raise DirgeoError(
            f"{root} has checkpoints but no tracker, so Megatron would start again. {how_to_track(root)}"
        )
    return None
