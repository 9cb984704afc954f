"""Find out before the work starts that a conversion's output will not fit."""

import shutil
from pathlib import Path

from ..files import nearest_existing_parent
from ..geometry.errors import DirgeoError


def check_disk(out: Path, needed: int) -> None:
    folder = nearest_existing_parent(out)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some network file systems report no size
        raise DirgeoError(
            f"{out} needs {needed / 1e9:.1f} GB, and {folder} has {usage.free / 1e9:.1f} GB free. "
            "Make room, or choose another output."
        )
