"""Read the user's text as a stream of documents, without importing torch, Megatron or transformers.

for text in Documents(["notes.txt", "web/*.jsonl.zst"], ReadOptions(text_unit="file")):
    ...
"""

import io
import os
from collections.abc import Generator, Iterable, Iterator

from ..errors import DirgeoError
from .sources import BadRecord, HubDataset, LocalInput, ReadOptions, Record, Source, find_inputs, too_long
from .tables import dataset_records, parquet_records
from .text_files import is_unicode, json_records, text_records

__all__ = ["Documents", "HubDataset", "ReadOptions"]

_FILE_READERS = {"jsonl": json_records, "parquet": parquet_records, "text": text_records}
_PROBLEMS_KEPT = 10


class Documents:
    """Iterates over the non-empty documents of its sources, in order. Paths are checked on construction.

    A bad record raises `DirgeoError` with its file and line, unless `options.skip_bad` is set. `empty` and
    `bad` count what the latest pass has skipped, and `problems` describes the first few bad records.
    """

    def __init__(self, sources: Source | Iterable[Source], options: ReadOptions | None = None) -> None:
        self.options = options or ReadOptions()
        if isinstance(sources, str | os.PathLike | HubDataset):
            sources = [sources]
        self.inputs = find_inputs(sources, self.options)
        sizes = [source.size if isinstance(source, LocalInput) else None for source in self.inputs]
        self._total_bytes = None if None in sizes else sum(filter(None, sizes))
        self._start_pass()

    def __iter__(self) -> Generator[str, None, None]:
        self._start_pass()
        for source in self.inputs:
            for number, value in self._records(source):
                text = self._as_text(value)
                if isinstance(text, BadRecord):
                    self._report(source, number, text.reason)
                elif not text or text.isspace():
                    self.empty += 1
                else:
                    yield text

    @property
    def fraction_read(self) -> float | None:
        """The fraction of the bytes on disk that has been read, or None when a source has no known size."""
        if not self._total_bytes:
            return None
        position = self._file.tell() if self._file and not self._file.closed else 0
        return min((self._finished_bytes + position) / self._total_bytes, 1.0)

    def _start_pass(self) -> None:
        self.empty = 0
        self.bad = 0
        self.problems: list[str] = []
        self._finished_bytes = 0
        self._file: io.BufferedReader | None = None

    def _records(self, source: LocalInput | HubDataset) -> Iterator[Record]:
        if isinstance(source, HubDataset) or source.format == "saved":
            yield from dataset_records(source, self.options)
            return
        with source.path.open("rb") as self._file:
            yield from _FILE_READERS[source.format](self._file, str(source), self.options)
        self._finished_bytes += source.size or 0

    def _as_text(self, value: object) -> str | BadRecord:
        if isinstance(value, BadRecord):
            return value
        if not isinstance(value, str):
            found = "null" if value is None else f"of type {type(value).__name__}"
            return BadRecord(f"{self.options.key!r} is {found}, not a string")
        if len(value) > self.options.max_document_chars:
            return too_long(self.options)
        if not is_unicode(value):
            return BadRecord("the text holds half of a surrogate pair, which is not a character")
        return value

    def _report(self, source: LocalInput | HubDataset, number: int, reason: str) -> None:
        unit = "line" if isinstance(source, LocalInput) and source.format in ("jsonl", "text") else "row"
        problem = f"{source}, {unit} {number}: {reason}"
        if not self.options.skip_bad:
            raise DirgeoError(f"{problem}. Correct it, or pass --skip-bad.")
        self.bad += 1
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(problem)
