"""Write Megatron's indexed dataset, byte for byte as its `IndexedDatasetBuilder` does, in constant memory.

That builder keeps three Python lists with an entry per document, which is over 100 GB for a billion
documents. Importing it also takes longer than tokenizing a small corpus. Here the lengths are kept in a file,
and the index's three arrays are streamed from there.
"""

import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy

from .encoder import Encoded

INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_VERSION = 1
_DTYPE_CODES = {"int32": 4, "uint16": 8}
_DOCUMENTS_AT_ONCE = 1 << 16


def token_dtype(vocab_size: int) -> str:
    # `DType.optimal_dtype` switches at 65,500. But with --per-dataset-sequences-path, training does not
    # read the dtype from the index, and assumes the dtype that is returned here.
    return "uint16" if vocab_size <= 1 << 16 else "int32"


def write_dataset(batches: Iterable[Encoded], bin_path: Path, idx_path: Path, dtype: str) -> None:
    with tempfile.TemporaryFile(dir=idx_path.parent) as lengths:
        with bin_path.open("wb") as tokens:
            for batch in batches:
                tokens.write(numpy.asarray(batch.ids, dtype).data)
                lengths.write(numpy.asarray(batch.lengths, numpy.int32).data)
        with idx_path.open("wb") as index:
            _write_index(index, lengths, dtype)
    for path in (bin_path, idx_path):
        with path.open("rb+") as file:
            os.fsync(file)  # a network file system may report a full disk only now


def _write_index(index: IO[bytes], lengths: IO[bytes], dtype: str) -> None:
    """Write the index: the header, the sequences' lengths, their byte offsets, and the documents' bounds."""
    count = lengths.tell() // numpy.dtype(numpy.int32).itemsize
    index.write(INDEX_MAGIC + struct.pack("<QBQQ", _INDEX_VERSION, _DTYPE_CODES[dtype], count, count + 1))
    for chunk in _chunks(lengths):
        index.write(chunk.data)
    offset = 0
    for chunk in _chunks(lengths):
        sizes = chunk.astype(numpy.int64) * numpy.dtype(dtype).itemsize
        index.write((offset + sizes.cumsum() - sizes).data)
        offset += int(sizes.sum())
    for start in range(0, count + 1, _DOCUMENTS_AT_ONCE):
        index.write(numpy.arange(start, min(start + _DOCUMENTS_AT_ONCE, count + 1), dtype="<i8").data)


def _chunks(lengths: IO[bytes]) -> Iterator[Any]:
    lengths.seek(0)
    while data := lengths.read(_DOCUMENTS_AT_ONCE * numpy.dtype(numpy.int32).itemsize):
        yield numpy.frombuffer(data, numpy.int32)
