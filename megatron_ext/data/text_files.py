"""Records from JSON Lines and plain text, compressed or not, in memory bounded by the document limit."""

import codecs
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..geometry.errors import DirgeoError
from .sources import COMPRESSION_SUFFIXES, BadRecord, ReadOptions, Record, missing_key, too_long

# zstandard's reader takes a truncated file for a whole one. This one raises, as gzip does.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd opens with a skippable frame
_LONGEST_JSON_ESCAPE = len(r"\ud83d\ude00")
_ROOM_FOR_OTHER_KEYS = 1 << 20

type _Line = tuple[int, str | BadRecord]


def json_records(file: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    limit = options.max_document_chars * _LONGEST_JSON_ESCAPE + _ROOM_FOR_OTHER_KEYS
    for number, line in _lines(file, name, options, limit):
        if isinstance(line, BadRecord):
            yield number, line
        elif line.strip():
            yield number, _json_value(line, options.key)


def text_records(file: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    lines = _lines(file, name, options, options.max_document_chars)
    if options.text_unit == "file":
        yield _joined(lines, options)
    elif options.text_unit == "line":
        yield from (line for line in lines if not _is_blank(line))
    else:
        yield from (_joined(run, options) for blank, run in groupby(lines, _is_blank) if not blank)


def _json_value(line: str, key: str) -> object:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return BadRecord(f"this is not valid JSON ({problem}; each line must be one whole object)")
    except (RecursionError, ValueError):
        return BadRecord("the JSON is nested too deeply or holds too long a number")
    if not isinstance(record, dict):
        return BadRecord("this is not a JSON object (`jq -c '.[]'` turns an array into one object a line)")
    return record[key] if key in record else BadRecord(missing_key(key, record))


def _is_blank(line: _Line) -> bool:
    return isinstance(line[1], str) and not line[1].strip()


def _joined(lines: Iterator[_Line], options: ReadOptions) -> Record:
    parts: list[str] = []
    size = -1
    number = 1
    for number, line in lines:
        if isinstance(line, BadRecord):
            return number, line
        size += len(line) + 1
        if size > options.max_document_chars:
            return number - len(parts), too_long(options, "choose a smaller --text-unit")
        parts.append(line)
    return max(number - len(parts) + 1, 1), "\n".join(parts)


def _lines(file: io.BufferedReader, name: str, options: ReadOptions, limit: int) -> Iterator[_Line]:
    number = 0
    try:
        stream = _decompressed(file, name)
        encoding = _encoding(stream.peek(4), options.encoding)
        # Undecodable bytes become surrogates, so that the fault is pinned to its line, and can be skipped.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            while line := text.readline(limit + 2):  # with room for a byte-order mark and the newline
                if len(line) == limit + 2 and not line.endswith("\n"):
                    while line and not line.endswith("\n"):
                        line = text.readline(1 << 20)
                    content: str | BadRecord = too_long(options)
                else:
                    content = _checked(line, encoding)
                number += 1
                yield number, content
        finally:
            if not text.closed:
                text.detach()  # the caller owns the file
    except (EOFError, OSError, UnicodeError, zlib.error, zstd.ZstdError) as error:
        # Not a bad record: nobody can count what a damaged file has lost.
        raise DirgeoError(
            f"{name} is cut short or damaged after line {number} ({error}). Fetch it again, or leave it out."
        ) from None


def _checked(line: str, encoding: str) -> str | BadRecord:
    if "\0" in line:
        return BadRecord("there are NUL bytes (for unmarked UTF-16, pass --encoding utf-16-le)")
    if not is_unicode(line):
        return BadRecord(f"the bytes are not {encoding} (name the file's encoding, as in --encoding cp1252)")
    # Files joined with `cat` have a byte-order mark at the start of any line.
    return line.removeprefix("\ufeff").removesuffix("\n")


def is_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _decompressed(file: io.BufferedReader, name: str) -> Any:
    start = file.peek(4)
    if len(start) < 4 and name.lower().endswith(COMPRESSION_SUFFIXES):
        raise EOFError("no room for a header")
    if start.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(_ZSTD_MAGIC):
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long` goes past the default
        return zstd.ZstdFile(file, options={window: window.bounds()[1]})
    return file


def _encoding(start: bytes, default: str) -> str:
    return next((name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), default)
