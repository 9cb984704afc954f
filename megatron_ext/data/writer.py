"""Write an indexed dataset with Megatron's `IndexedDatasetBuilder`, in constant memory.

The builder keeps three Python lists with an entry per document, which is over 100 GB for a billion documents.
Here it writes the tokens and the index's header. The lengths wait in a file, and the index's three arrays are
streamed from there. The result is the builder's own, byte for byte.
"""

import logging
import os
import struct
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

import numpy

from .encoder import Encoded

_DOCUMENTS_AT_ONCE = 1 << 16
# How the index of an empty dataset ends: no sequences, one document boundary, and that boundary.
_EMPTY_INDEX_BODY = struct.pack("<QQq", 0, 1, 0)


def token_dtype(vocab_size: int) -> str:
    # `DType.optimal_dtype` changes over at 65,500. But with --per-dataset-sequences-path, training does not
    # read the dtype from the index, and takes this one for granted.
    return "uint16" if vocab_size <= 1 << 16 else "int32"


def write_dataset(batches: Iterable[Encoded], bin_path: Path, idx_path: Path, dtype: str) -> None:
    with _quiet():
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(bin_path), dtype=numpy.dtype(dtype).type)
    try:
        with tempfile.TemporaryFile(dir=idx_path.parent) as lengths:
            for batch in batches:
                builder.add_document(batch.ids, lengths=[])
                builder.document_indices.pop()
                lengths.write(numpy.array(batch.lengths, numpy.int32).data)
            builder.finalize(str(idx_path))
            _fill_index(idx_path, lengths, numpy.dtype(dtype).itemsize)
    finally:
        with suppress(OSError):  # after a failed write, closing fails in the same way
            builder.data_file.close()
    for path in (bin_path, idx_path):
        with path.open("rb+") as file:
            os.fsync(file)  # a network file system may report a full disk no sooner


def _fill_index(idx_path: Path, lengths: IO[bytes], token_bytes: int) -> None:
    count = lengths.tell() // numpy.dtype(numpy.int32).itemsize
    with idx_path.open("rb+") as index:
        index.seek(-len(_EMPTY_INDEX_BODY), os.SEEK_END)
        if index.read() != _EMPTY_INDEX_BODY:
            raise RuntimeError("This version of Megatron writes an index format that dirgeo does not know.")
        index.seek(-len(_EMPTY_INDEX_BODY), os.SEEK_END)
        index.write(struct.pack("<QQ", count, count + 1))
        for chunk in _chunks(lengths):
            index.write(chunk.data)
        offset = 0
        for chunk in _chunks(lengths):
            sizes = chunk.astype(numpy.int64) * token_bytes
            index.write((offset + sizes.cumsum() - sizes).data)
            offset += int(sizes.sum())
        for start in range(0, count + 1, _DOCUMENTS_AT_ONCE):
            index.write(numpy.arange(start, min(start + _DOCUMENTS_AT_ONCE, count + 1), dtype="<i8").data)


def _chunks(lengths: IO[bytes]) -> Iterator[Any]:
    lengths.seek(0)
    while data := lengths.read(_DOCUMENTS_AT_ONCE * numpy.dtype(numpy.int32).itemsize):
        yield numpy.frombuffer(data, numpy.int32)


@contextmanager
def _quiet() -> Iterator[None]:
    """Importing Megatron warns about CUDA, Transformer Engine and Apex, none of which matters here."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(previous)
