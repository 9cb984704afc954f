"""Write output so that it appears whole or not at all, and replaces nothing by accident."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .errors import DirgeoError

CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS)


def refuse_existing(path: Path, overwrite: bool) -> None:
    if not overwrite and (path.exists() or path.is_symlink()):
        raise DirgeoError(f"{path} already exists. Choose another output, or pass --overwrite to replace it.")


def _nearest_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.resolve().parents if parent.exists())


def check_writable(path: Path, shown: str | None = None) -> None:
    parent = _nearest_existing_parent(path)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise DirgeoError(
            f"Cannot write {shown or path}: {parent} is not a writable folder. Choose another place."
        )


def check_disk(out: Path, needed: int) -> None:
    folder = _nearest_existing_parent(out)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # some network file systems report no size
        raise DirgeoError(
            f"{out} needs {needed / 1e9:.1f} GB, and {folder} has {usage.free / 1e9:.1f} GB free. "
            "Make room, or choose another output."
        )


class FolderKind(NamedTuple):
    """Recognises a folder that a command wrote, which is all that its `--overwrite` may delete."""

    name: str
    matches: Callable[[list[Path]], bool]
    """Is given a folder's entries."""

    @classmethod
    def holding_only(cls, name: str, *patterns: str) -> "FolderKind":
        return cls(name, lambda entries: all(any(map(entry.match, patterns)) for entry in entries))

    @classmethod
    def marked_by(cls, name: str, marker: str) -> "FolderKind":
        return cls(name, lambda entries: any(entry.name == marker for entry in entries))


def _is_model(entries: list[Path]) -> bool:
    """A trainer's folder has a config too, and its checkpoints in subfolders."""
    subfolders = {entry.name for entry in entries if entry.is_dir()}
    harmless = {"__pycache__", ".cache", "additional_chat_templates"}
    return subfolders <= harmless and any(entry.name == "config.json" for entry in entries)


MODEL = FolderKind("a Hugging Face model", _is_model)


def check_output_folder(
    folder: Path, overwrite: bool, kind: FolderKind, inputs: Iterable[str | Path] = ()
) -> None:
    """Make sure, before the work starts, that writing `folder` can succeed and loses nothing else."""
    for source in map(Path, inputs):
        if source.exists() and source.resolve().is_relative_to(folder.resolve()):
            raise DirgeoError(f"Replacing {folder} would delete the input {source}. Choose another output.")
    _refuse_current_folder(folder)
    entries = [entry for entry in folder.glob("*") if entry.name != ".DS_Store"]
    if folder.is_file() or (entries and not kind.matches(entries)):
        raise DirgeoError(
            f"{folder} already exists and holds more than {kind.name}, so it is never replaced. "
            "Choose another output."
        )
    refuse_existing(folder, overwrite)
    check_writable(folder)


def _refuse_current_folder(path: Path) -> None:
    if Path.cwd().is_relative_to(path.resolve()):
        raise DirgeoError(f"Replacing {path} would delete the current folder. Choose another output.")


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to go on while another process writes `path`. A killed process leaves no lock."""
    check_writable(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    with lock.open("a") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.fstat(held.fileno()).st_nlink > 0  # its last holder may have just deleted it
        except OSError as error:  # Lustre can be mounted without locks
            is_ours = not isinstance(error, BlockingIOError)
        if not is_ours:
            raise DirgeoError(f"Another process is writing {path}. Wait for it, or choose another output.")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def staged(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a free name at which to make a file or a folder, which becomes `path` if the block succeeds."""
    refuse_existing(path, overwrite)
    _refuse_current_folder(path)
    check_writable(path)
    path = path.resolve()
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
