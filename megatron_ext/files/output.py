"""Check the place of an output before the work, and put the output there after it."""

import errno
import itertools
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..errors import DirgeoError
from . import ownership

CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS)
_MOST_NAMED = 5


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
    """Recognises the kind of folder that a command writes, so that no other kind is overwritten."""

    name: str
    matches: Callable[[list[Path]], bool]
    """Takes a folder's entries, and returns whether the folder is of this kind."""
    is_replaced: bool = False
    """Whether the command replaces the folder, and does not add to it. Then each file must be dirgeo's."""

    @classmethod
    def holding_only(cls, name: str, *patterns: str) -> "FolderKind":
        return cls(name, lambda entries: all(any(map(entry.match, patterns)) for entry in entries))

    @classmethod
    def marked_by(cls, name: str, marker: str, is_replaced: bool = False) -> "FolderKind":
        return cls(name, lambda entries: any(entry.name == marker for entry in entries), is_replaced)


MODEL = FolderKind.marked_by("a Hugging Face model", "config.json", is_replaced=True)


def check_output_folder(
    folder: Path, overwrite: bool, kind: FolderKind, inputs: Iterable[str | Path] = ()
) -> None:
    """Make sure, before the work starts, that writing `folder` can succeed and loses nothing else."""
    for source in map(Path, inputs):
        if source.exists() and source.resolve().is_relative_to(folder.resolve()):
            raise DirgeoError(f"Replacing {folder} would delete the input {source}. Choose another output.")
    _refuse_current_folder(folder)
    entries = [entry for entry in folder.glob("*") if entry.name not in (".DS_Store", ownership.RECORD)]
    # Files that the user moved out, as our error message advises, still count in deciding the folder's kind.
    recorded = [folder / name for name in ownership.recorded_in(folder)] if kind.is_replaced else []
    if folder.is_file() or (entries and not kind.matches(entries + recorded)):
        raise DirgeoError(
            f"{folder} already exists and does not look like {kind.name}, so dirgeo will not replace it. "
            "Choose another output."
        )
    if kind.is_replaced:  # check this first, since the next error suggests --overwrite, which would not help
        _refuse_foreign_in(folder)
    refuse_existing(folder, overwrite)
    check_writable(folder)


def check_output_file(path: Path, overwrite: bool) -> None:
    """Make sure, before the work starts, that `staged_file` can write `path` and loses nothing."""
    if path.exists() and (reason := ownership.foreign_file(path.resolve())):
        raise DirgeoError(
            f"{path} {reason}, so --overwrite never replaces it. Move it, or choose another output."
        )
    refuse_existing(path, overwrite)
    check_writable(path)


def _refuse_foreign_in(folder: Path) -> None:
    if not (folder.is_dir() and (foreign := ownership.foreign_in(folder.resolve()))):
        return
    named = [f"{shlex.quote(name)} {reason}" for name, reason in foreign.items()]
    more = f", and {len(named) - _MOST_NAMED:,} more" if len(named) > _MOST_NAMED else ""
    raise DirgeoError(
        f"{folder} holds files that --overwrite never deletes: {'; '.join(named[:_MOST_NAMED])}{more}.\n"
        "Move them out of the folder, or choose another output."
    )


def _refuse_current_folder(path: Path) -> None:
    if Path.cwd().is_relative_to(path.resolve()):
        raise DirgeoError(f"Replacing {path} would delete the current folder. Choose another output.")


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Lock `path`, or raise an error if another process is writing it. A killed process leaves no lock."""
    from filelock import FileLock, Timeout  # slow to import, and `dirgeo --help` imports this module

    check_writable(path)
    path = path.resolve()
    lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise DirgeoError(
            f"Another process is writing {path}. Wait for it, or choose another output."
        ) from None
    except (OSError, NotImplementedError):  # Lustre and NFS can be mounted without locks
        pass
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextmanager
def staged(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a new file or folder. It is renamed to `path` if the block succeeds.

    A new folder gets a record of its files. An old one is replaced only if dirgeo wrote all that it holds.
    """
    refuse_existing(path, overwrite)
    with _draft_of(path) as draft:
        yield draft
        if draft.is_dir():
            ownership.record_folder(draft, ownership.contents(draft))
            with _keeping_if_refused(draft, path):
                refuse_existing(path, overwrite)
                _replace_folder(draft, path.resolve())
        else:
            refuse_existing(path, overwrite)
            if path.is_dir():
                raise DirgeoError(
                    f"{path} is a folder, and dirgeo never replaces a folder with a file. Choose another "
                    "output."
                )
            draft.replace(path.resolve())


@contextmanager
def staged_file(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Like `staged`, for a file that the user chose. It replaces only an unchanged file that dirgeo wrote."""
    with _draft_of(path) as draft:
        yield draft
        with _keeping_if_refused(draft, path):
            check_output_file(path, overwrite)
        ownership.replace_file(draft, path.resolve())


@contextmanager
def staged_files(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. After the block, move each of its files into `folder` with `staged_file`."""
    with _draft_of(folder / "files") as drafts:
        drafts.mkdir()
        yield drafts
        refusals = []
        for file in sorted(drafts.iterdir()):
            try:
                with staged_file(folder / file.name, overwrite=True) as draft:
                    file.rename(draft)
            except DirgeoError as refusal:
                refusals.append(str(refusal))
    if refusals:
        raise DirgeoError("\n".join(refusals))


@contextmanager
def written_in_place(folder: Path, marker: str) -> Iterator[None]:
    """Clear a demo's folder and let the block write directly into it, so that logs can be read meanwhile."""
    with staged(folder, overwrite=True) as draft:
        draft.mkdir()
        (draft / marker).touch()
    (folder / ownership.RECORD).unlink()  # after a kill, it would mark the demo's files as the user's
    try:
        yield
    finally:
        # Recognise our files by name, since the user may have put a file there meanwhile.
        ownership.record_folder(folder, ownership.recognised(folder, ownership.contents(folder)))


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    _refuse_current_folder(path)
    check_writable(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename cannot cross file systems.
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as scratch:
        yield Path(scratch, path.name)


@contextmanager
def _keeping_if_refused(draft: Path, path: Path) -> Iterator[None]:
    """Save the finished work under an unused name if `path` was taken while the command ran."""
    try:
        yield
    except DirgeoError as refusal:
        stem, suffix = (draft.name, "") if draft.is_dir() else (draft.stem, draft.suffix)
        names = (path.resolve().with_name(f"{stem}.new-{number}{suffix}") for number in itertools.count(1))
        kept = draft.rename(next(name for name in names if not os.path.lexists(name)))
        raise DirgeoError(f"{refusal}\nThe new output is complete, and was saved as {kept}.") from None


def _replace_folder(draft: Path, path: Path) -> None:
    if not path.exists():
        draft.rename(path)
        return
    if not path.is_dir():
        raise DirgeoError(f"{path} is not a folder, so it is never replaced. Choose another output.")
    before = ownership.contents(path)
    _refuse_foreign_in(path)
    # A folder cannot be renamed over, so move the old one aside until the new one is in place.
    aside = Path(tempfile.mkdtemp(prefix=f".{path.name}.replaced-", dir=path.parent))
    old = path.rename(aside / path.name)
    try:
        if ownership.contents(old) != before:
            raise DirgeoError(f"Another process is writing {path}. Wait for it, or choose another output.")
        draft.rename(path)
    except BaseException:
        old.rename(path)
        aside.rmdir()
        raise
    shutil.rmtree(aside)
