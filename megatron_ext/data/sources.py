"""Find the files and datasets to read, and define the options for reading them."""

import glob
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import DirgeoError

FORMATS = {
    "jsonl": (".jsonl", ".json", ".ndjson"),
    "parquet": (".parquet",),
    "text": (".txt", ".text", ".md", ".rst", ".raw", ".tokens"),
}
COMPRESSIONS = {".gz": None, ".zst": "zst", ".zstd": "zst"}
TEXT_UNITS = ("paragraph", "line", "file")


@dataclass(frozen=True)
class ReadOptions:
    """How to read documents from files and datasets.

    Args:
        key: the JSON key or the column that holds the text.
        format: `"jsonl"`, `"parquet"` or `"text"`. By default, it is inferred from each file's name.
        text_unit: one document of a text file: a `"paragraph"`, a `"line"` or the `"file"`.
        encoding: the Python codec of files that have no byte-order mark.
        split: the split of a dataset, such as `"train"`.
        max_document_chars: a longer document is a bad record.
        skip_bad: count bad records and continue. By default, the first bad record raises an error.

    Raises:
        DirgeoError: if a value is not one of those allowed.
    """

    key: str = "text"
    format: str | None = None
    text_unit: str = "paragraph"
    encoding: str = "utf-8"
    split: str | None = None
    max_document_chars: int = 10_000_000
    skip_bad: bool = False

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise DirgeoError(f"Unknown format {self.format!r}. Choose from {', '.join(FORMATS)}.")
        if self.text_unit not in TEXT_UNITS:
            raise DirgeoError(f"Unknown text unit {self.text_unit!r}. Choose from {', '.join(TEXT_UNITS)}.")
        if self.max_document_chars < 1:
            raise DirgeoError(f"--max-document-chars must be at least 1, not {self.max_document_chars}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise DirgeoError(
                f"Unknown encoding {self.encoding!r}. Pass a Python codec, such as cp1252 or utf-16-le."
            ) from None


@dataclass(frozen=True)
class HubDataset:
    """A dataset that `datasets.load_dataset(name, config)` can load. It is streamed, not downloaded."""

    name: str
    config: str | None = None

    def __str__(self) -> str:
        return self.name if self.config is None else f"{self.name} ({self.config})"


@dataclass(frozen=True)
class LocalInput:
    """A file in one of `FORMATS`, or a `save_to_disk` folder. A pipe or a folder has no size."""

    path: Path
    format: str
    size: int | None

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class BadRecord:
    """Stands for a line or a row that holds no usable text."""

    reason: str


type Source = str | os.PathLike[str] | HubDataset
# The number of a line or row, from 1, and its content.
type Record = tuple[int, object]


def too_long(options: ReadOptions, remedy: str = "split it") -> BadRecord:
    limit = options.max_document_chars
    return BadRecord(f"the document is over {limit:,} characters ({remedy}, or raise --max-document-chars)")


def missing_key(key: str, present: Iterable[str]) -> str:
    names = ", ".join(repr(name[:40]) for name in list(present)[:12]) or "none"
    return f"there is no key {key!r} (found {names}; choose with --json-keys)"


def find_inputs(sources: Iterable[Source], options: ReadOptions) -> list[LocalInput | HubDataset]:
    """Expand patterns and check every path, so that a mistake in any path is found before work starts."""
    inputs: list[LocalInput | HubDataset] = []
    for source in sources:
        if isinstance(source, HubDataset):
            # load_dataset would read such a folder's bookkeeping as its rows, or refuse it.
            saved = _is_saved_dataset(Path(source.name))
            inputs.append(_describe(Path(source.name), options) if saved else source)
        else:
            inputs.extend(_describe(path, options) for path in _expand(Path(source).expanduser()))
    if not inputs:
        raise DirgeoError("There is nothing to read. Pass at least one file or dataset.")
    if options.split and all(isinstance(found, LocalInput) and found.format in FORMATS for found in inputs):
        raise DirgeoError(
            "--dataset-split does not apply to plain files. Drop it, and pass only the files that you want."
        )
    return inputs


def _expand(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        return [Path(match) for match in matches]
    raise DirgeoError(f"{path} does not exist. Check the path. For a dataset on the Hub, use --dataset.")


def _describe(path: Path, options: ReadOptions) -> LocalInput:
    if not os.access(path, os.R_OK):
        raise DirgeoError(f"{path} cannot be read. Check its permissions, or its target if it is a link.")
    if path.is_dir():
        if _is_saved_dataset(path):
            return LocalInput(path, "saved", None)
        raise DirgeoError(
            f"{path} is a folder, but not a dataset from save_to_disk. To read the files in it, pass a "
            f"pattern such as '{path}/**/*.jsonl'."
        )
    size = path.stat().st_size if path.is_file() else None
    if size in (0, 1) and path.suffix.lower() in COMPRESSIONS:
        raise DirgeoError(
            f"{path} is cut short or damaged: it has no header. Fetch it again, or leave it out."
        )
    return LocalInput(path, options.format or _format_from_name(path), size)


def _is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() or (path / "dataset_dict.json").exists()


def _format_from_name(path: Path) -> str:
    name = Path(path.name.lower())
    if name.suffix in COMPRESSIONS:
        name = Path(name.stem)
    for format_name, suffixes in FORMATS.items():
        if name.suffix in suffixes:
            return format_name
    # Do not assume plain text: the model would silently train on the syntax of a CSV or an HTML file.
    raise DirgeoError(
        f"The name of {path} does not show its format. Rename it to end in .jsonl, .parquet or .txt, or "
        "pass --format."
    )
