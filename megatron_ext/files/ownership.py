"""Record which files dirgeo wrote, and later distinguish them from files that a user added or changed.

A folder holds its record, and a single file has one beside it. The record gives each file's size and digest,
and no time or absolute path, so it stays true when the output is moved or copied.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

from ..formats import WRITTEN_FILES
from . import unrecorded

RECORD = ".dirgeo-files.json"
ADDED, CHANGED = "was not written by dirgeo", "has changed since dirgeo wrote it"

# Programs make these again by themselves. The last is the draft of a dirgeo that was killed.
_DISPOSABLE = (
    f"*{RECORD}",
    ".DS_Store",
    "__pycache__",
    "__pycache__/*.pyc",
    ".cache/huggingface/*",
    ".*.partial-????????/*",
)
_LARGE_FILE = 1 << 24
_READERS = 8
_EMPTY_FOLDER = "empty folder"

type Fingerprints = dict[str, str]
"""By each file's path within the folder."""


def contents(folder: Path) -> list[str]:
    """List the files, links and empty folders at any depth, except disposable ones. No link is followed."""
    return [
        name
        for name in sorted(_leaves(folder))
        if not any(fnmatchcase(f"/{name}", f"*/{pattern}") for pattern in _DISPOSABLE)
    ]


def _leaves(folder: Path, prefix: str = "") -> Iterator[str]:
    for entry in os.scandir(folder):
        inside: list[str] = []
        if entry.is_dir(follow_symlinks=False):
            with suppress(PermissionError):
                inside = list(_leaves(Path(entry), f"{prefix}{entry.name}/"))
        yield from inside or [prefix + entry.name]


def record_folder(folder: Path, names: Iterable[str]) -> None:
    _write(folder / RECORD, _fingerprints(folder, names))


def replace_file(draft: Path, path: Path) -> None:
    """Rename `draft` to `path`, and record it."""
    _record_beside(path).unlink(missing_ok=True)  # after a kill, it would mark the new file as changed
    draft.replace(path)
    _write(_record_beside(path), _fingerprints(path.parent, [path.name]))


def recorded_in(folder: Path) -> set[str]:
    """Return the top-level entries that `folder` had when it was written."""
    return {name.partition("/")[0] for name in _read(folder / RECORD) or ()}


def foreign_in(folder: Path) -> dict[str, str]:
    """Return `ADDED` or `CHANGED` for each entry of `folder` that must not be deleted."""
    names = contents(folder)
    if (recorded := _read(folder / RECORD)) is not None:
        return _compared(folder, names, recorded)
    untouched = recognised(folder, names)
    return {name: CHANGED if name in untouched else ADDED for name in names if not untouched.get(name)}


def recognised(folder: Path, names: list[str]) -> unrecorded.Untouched:
    """Find dirgeo's files in a folder with no record. A subfolder's own record is used if it has one."""
    untouched = unrecorded.recognise(folder, names)
    for part in {Path(name).parent for name in untouched} - {Path()}:
        if recorded := _read(folder / part / RECORD):
            foreign = foreign_in(folder / part)
            untouched |= {str(part / x): x not in foreign for x in recorded if (folder / part / x).exists()}
    return untouched


def foreign_file(path: Path) -> str | None:
    """Return `ADDED` or `CHANGED` if the file must not be replaced."""
    if (recorded := _read(_record_beside(path))) is not None:
        return _compared(path.parent, [path.name], recorded).get(path.name)
    return None if path.is_file() and unrecorded.is_output_file(path) else ADDED


@contextmanager
def amending(folder: Path, *patterns: str) -> Iterator[None]:
    """Keep an output replaceable while the block rewrites, in place, the files that match `patterns`.

    A file that the user had changed before stays theirs. A folder that dirgeo did not write gets no record.
    """
    recorded = _read(folder / RECORD)
    if recorded is None and folder.is_dir():
        untouched = recognised(folder, contents(folder))
        recorded = _fingerprints(folder, filter(untouched.get, untouched)) if untouched else None
    if recorded is None:
        yield
        return

    def amended() -> list[str]:
        return [path.name for pattern in patterns for path in folder.glob(pattern)]

    theirs = _compared(folder, amended(), recorded)
    try:
        yield
    finally:
        _write(folder / RECORD, recorded | _fingerprints(folder, {*amended()} - theirs.keys()))


def _compared(folder: Path, names: list[str], recorded: Mapping[str, str]) -> dict[str, str]:
    found = _fingerprints(folder, (name for name in names if name in recorded))
    emptied = {str(parent) for name in recorded for parent in Path(name).parents}
    names = [name for name in names if name not in emptied or _fingerprint(folder / name) != _EMPTY_FOLDER]
    differing = (name for name in names if name not in found or found[name] != recorded[name])
    return {name: CHANGED if name in recorded else ADDED for name in differing}


def _fingerprints(folder: Path, names: Iterable[str]) -> Fingerprints:
    """Return each file's fingerprint. An unreadable file is left out, so that it never counts as ours."""
    names = sorted(names)
    with ThreadPoolExecutor(_READERS) as readers:
        found = readers.map(_fingerprint, (folder / name for name in names))
        return {name: fingerprint for name, fingerprint in zip(names, found, strict=True) if fingerprint}


def _fingerprint(path: Path) -> str | None:
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return f"link to {path.readlink()}"
        if stat.S_ISDIR(status.st_mode):
            return None if any(path.iterdir()) else _EMPTY_FOLDER
        if stat.S_ISREG(status.st_mode):
            state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            digest = _digest(path) if status.st_size < _LARGE_FILE else _remembered_digest(path, state)
            return f"{status.st_size} bytes, xxh3 {digest}"
    return None


def _digest(path: Path) -> str:
    from xxhash import xxh3_128  # the machines that only run `dirgeo qualify` may lack it

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


@lru_cache(maxsize=4096)
def _remembered_digest(path: Path, state: tuple[int, ...]) -> str:
    """Cache a large file's digest until it changes. An old output is checked before and after the work."""
    return _digest(path)


def _record_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}{RECORD}")


def _read(record: Path) -> Fingerprints | None:
    """Read a record, or return None if there is none. A damaged or too new record counts as empty."""
    if not os.path.lexists(record):
        return None
    try:
        return dict(WRITTEN_FILES.upgrade(json.loads(record.read_bytes()), record)["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _write(record: Path, files: Fingerprints) -> None:
    draft = record.with_name(f"{record.name}.{uuid4().hex}")
    try:
        draft.write_text(json.dumps(WRITTEN_FILES.stamp({"files": files}), indent=2, sort_keys=True) + "\n")
        draft.replace(record)
    finally:
        draft.unlink(missing_ok=True)
