"""Output that appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .geometry.errors import DirgeoError


def refuse_existing(path: Path, overwrite: bool) -> None:
    if not overwrite and (path.exists() or path.is_symlink()):
        raise DirgeoError(f"{path} already exists. Choose another output, or pass --overwrite to replace it.")


def check_writable(path: Path) -> None:
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise DirgeoError(f"Cannot write {path}: {parent} is not a writable folder. Choose another place.")


def refuse_foreign_folder(path: Path, overwrite: bool, own_file: str) -> None:
    """Even with `overwrite`, replace only a folder that is empty or that `own_file` shows to be ours."""
    if path.exists() and not (path / own_file).exists() and (not path.is_dir() or any(path.iterdir())):
        raise DirgeoError(f"{path} holds something other than this command's output. Choose another.")
    refuse_existing(path, overwrite)


@contextmanager
def staged(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a free name at which to make a file or a folder, which becomes `path` if the block succeeds."""
    refuse_existing(path, overwrite)
    path = path.resolve()
    if Path.cwd().is_relative_to(path):
        raise DirgeoError(f"Replacing {path} would delete the current folder. Choose another output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename cannot cross file systems.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        refuse_existing(path, overwrite)
        _replace(draft, path)


def _replace(draft: Path, path: Path) -> None:
    if not path.exists() or (path.is_file() and draft.is_file()):
        draft.replace(path)
        return
    # A folder cannot be renamed over, so the old one steps aside until the new one is in place.
    aside = Path(tempfile.mkdtemp(prefix=f".{path.name}.replaced-", dir=path.parent))
    old = path.rename(aside / path.name)
    try:
        draft.rename(path)
    except BaseException:
        old.rename(path)
        aside.rmdir()
        raise
    shutil.rmtree(aside)
