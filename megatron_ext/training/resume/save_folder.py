"""Say which run a --save folder belongs to, and find that run's latest checkpoint, persistent or not."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from ...checkpoints.history import history_of
from ...checkpoints.locate import NON_PERSISTENT, how_to_track, iteration_of, saved_iterations, tracked_folder
from ...checkpoints.metadata import saved_arguments
from ...checkpoints.owner import Owner
from ...errors import DirgeoError, Refusal

UNSAVED_MARKER = ".dirgeo-no-checkpoint-yet"
"""Marks a folder whose first save has not finished. Otherwise it would seem to have lost its tracker."""


def local_path(path: str | None) -> Path | None:
    """Return the path, or None if it is unset or in object storage."""
    return Path(path) if path and "://" not in path else None


def is_same_path(first: str | Path | None, second: str | Path | None) -> bool:
    return first is not None and second is not None and Path(first).resolve() == Path(second).resolve()


def writes_checkpoints(args: Namespace) -> bool:
    """Tell whether this launch will save to a local --save."""
    only_reads = args.skip_train or args.ckpt_convert_format or args.freeze_all_layers
    return bool(local_path(args.save)) and not only_reads


def separate_recent_folder(args: Namespace | None) -> Path | None:
    """Return the folder outside --save in which this launch would keep non-persistent checkpoints."""
    is_global = args is not None and args.non_persistent_ckpt_type == "global"
    return local_path(args.non_persistent_global_ckpt_dir) if args and is_global else None


def folders_written(args: Namespace) -> list[Path]:
    """Return the folders that no other launch may use at the same time."""
    if not writes_checkpoints(args):
        return []
    return list(
        {path.resolve(): path for path in (separate_recent_folder(args), Path(args.save)) if path}.values()
    )


def latest_checkpoint(root: Path, args: Namespace | None = None) -> Path | None:
    """Return the latest checkpoint of the run whose --save is `root`, wherever that run keeps it."""
    kept = tracked_folder(root)
    if kept is None and saved_iterations(root) and not (root / UNSAVED_MARKER).exists():
        raise DirgeoError(
            f"{root} has checkpoints but no tracker, so Megatron would start again from step 0. "
            f"{how_to_track(root)}"
        )
    found = [kept, *(_recent_checkpoint(folder, args) for folder in recent_folders(root, args))]
    return max(filter(None, found), key=iteration_of, default=None)


def recent_folders(root: Path, args: Namespace | None) -> list[Path]:
    """Return the folders that hold non-persistent checkpoints of the run whose --save is `root`."""
    owner = Owner.of(root)
    outside = {separate_recent_folder(args), local_path(owner.non_persistent) if owner else None}
    return [root / NON_PERSISTENT, *(x for x in outside if x and _holds_run_of(x, root))]


def folder_rules(args: Namespace) -> list[Refusal]:
    """Refuse a folder outside --save in which this launch would delete another run's checkpoints."""
    shared = separate_recent_folder(args) if writes_checkpoints(args) else None
    converted = args.ckpt_convert_format and local_path(args.ckpt_convert_save)
    target = converted and converted / args.ckpt_convert_format
    return [
        Refusal(
            shared and _tracked_if_sound(shared) and not _holds_run_of(shared, Path(args.save)),
            f"--non-persistent-global-ckpt-dir {shared} holds the checkpoints of a different run",
            "Give each run a folder of its own, or drop the flag to keep them inside --save",
        ),
        Refusal(
            target and _tracked_if_sound(target),
            f"{target} holds a checkpoint already, which the conversion would replace",
            "Choose another --ckpt-convert-save",
        ),
    ]


def _recent_checkpoint(folder: Path, args: Namespace | None) -> Path | None:
    """Return the latest checkpoint in a non-persistent folder.

    Such a folder is often on a disk that is purged. That must not stop a launch that does not use the folder.
    """
    is_used = args is not None and args.non_persistent_ckpt_type == "global"
    return tracked_folder(folder) if is_used else _tracked_if_sound(folder)


def _holds_run_of(folder: Path, root: Path) -> bool:
    if (recent := _tracked_if_sound(folder)) is None:
        return False
    history = history_of(recent, saved := saved_arguments(recent))
    if history.launch is None and is_same_path(getattr(saved, "save", None), root):
        return True  # an earlier release recorded no id
    if kept := _tracked_if_sound(root):
        return history.run == history_of(kept, saved_arguments(kept)).run
    owner = Owner.of(root)
    return owner is not None and history.run == owner.run


def _tracked_if_sound(root: Path) -> Path | None:
    with suppress(DirgeoError, OSError):
        return tracked_folder(root)
    return None
