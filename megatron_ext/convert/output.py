"""Checks on a conversion's output, made before the work starts."""

import shutil
from pathlib import Path

from ..checkpoints.locate import saved_iterations
from ..checkpoints.metadata import INDEX
from ..files import refuse_existing
from ..geometry.errors import DirgeoError


def check_output(out: Path, source: Path, overwrite: bool) -> None:
    if source.exists() and source.resolve().is_relative_to(out.resolve()):
        raise DirgeoError(f"Replacing {out} would delete the input {source}. Choose another output.")
    refuse_existing(out, overwrite)
    if (out / INDEX).exists() or saved_iterations(out):
        raise DirgeoError(f"Replacing {out} would delete a training run's checkpoint. Choose another output.")


def check_disk(out: Path, needed: int) -> None:
    folder = next(parent for parent in out.resolve().parents if parent.exists())
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some network file systems report no size
        raise DirgeoError(
            f"{out} needs {needed / 1e9:.1f} GB, and {folder} has {usage.free / 1e9:.1f} GB free. "
            "Make room, or choose another output."
        )
