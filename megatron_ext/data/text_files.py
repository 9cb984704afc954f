"""Read JSON Lines and plain text, compressed or not. The limit on a document's size bounds the memory."""

import io
import json
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from charset_normalizer.utils import identify_sig_or_bom
from xopen import xopen

from ..errors import DirgeoError
from .sources import COMPRESSIONS, BadRecord, ReadOptions, Record, missing_key, too_long

_LONGEST_JSON_ESCAPE = len(r"\ud83d\ude00")
_ROOM_FOR_OTHER_KEYS = 1 << 20

type _Line = tuple[int, str | BadRecord]


def json_objects(
    file: io.BufferedReader, name: str, options: ReadOptions
) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    """Yield the number and the object of each line of a JSON Lines file. Blank lines are skipped."""
    limit = options.max_document_chars * _LONGEST_JSON_ESCAPE + _ROOM_FOR_OTHER_KEYS
    lines = (line for line in _lines(file, name, options, limit) if not _is_blank(line))
    for position, (number, line) in enumerate(lines):
        if isinstance(line, BadRecord):
            yield number, line
            continue
        if position == 0:
            _refuse_one_json_value(line.strip(), name)
        yield number, _json_object(line)


def _refuse_one_json_value(first_line: str, name: str) -> None:
    """Refuse a file that is one JSON value, and not JSON Lines.

    --skip-bad must not apply here: a few lines of such a file would parse, and the rest would be lost.
    """
    if re.match(r"\[\s*(\{|$)", first_line):
        fault, remedy = "an array", "jq -c '.[]' FILE"
    elif re.fullmatch(r'\{|\{\s*"[^"]*"\s*:\s*\[\s*(\{.*,)?', first_line):
        fault, remedy = "an object that spans several lines", "jq -c . FILE"
        remedy += ". If the records are in an array under KEY, use: jq -c '.KEY[]' FILE"
    else:
        return
    raise DirgeoError(
        f"{name} holds {fault}, but JSON Lines needs one object on each line. Convert the file with: {remedy}"
    )


def json_records(file: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    for number, found in json_objects(file, name, options):
        if isinstance(found, dict):
            found = found[options.key] if options.key in found else BadRecord(missing_key(options.key, found))
        yield number, found


def text_records(file: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    lines = _lines(file, name, options, options.max_document_chars)
    if options.text_unit == "file":
        yield _joined(lines, options)
    elif options.text_unit == "line":
        yield from (line for line in lines if not _is_blank(line))
    else:
        yield from (_joined(run, options) for blank, run in groupby(lines, _is_blank) if not blank)


def _json_object(line: str) -> dict[str, Any] | BadRecord:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return BadRecord(f"this is not valid JSON ({problem}; each line must be one complete object)")
    except (RecursionError, ValueError):
        return BadRecord("the JSON is nested too deeply or holds too long a number")
    if not isinstance(record, dict):
        return BadRecord("this is not a JSON object (`jq -c '.[]'` turns an array into one object per line)")
    return record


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
        # Without a name, xopen checks the content. Only pzstd files cannot be detected that way.
        unnamed = os.fdopen(file.fileno(), "rb", closefd=False)
        stream: Any = xopen(unnamed, "rb", threads=0, format=COMPRESSIONS.get(Path(name).suffix.lower()))
        marked, _ = identify_sig_or_bom(stream.peek(4))
        encoding = marked if marked in ("utf_8", "utf_16", "utf_32") else options.encoding
        # Undecodable bytes become surrogates, so that the bad line can be reported and skipped.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            while line := text.readline(limit + 2):  # with room for a byte-order mark and the newline
                content = _checked(line, encoding.replace("_", "-"))
                if len(line) == limit + 2 and not line.endswith("\n"):
                    while line and not line.endswith("\n"):
                        line = text.readline(1 << 20)
                    content = too_long(options)
                number += 1
                yield number, content
    except Exception as error:  # each decompressor has errors of its own
        # Not a bad record: nobody can count what a damaged file has lost.
        raise DirgeoError(
            f"{name} is cut short or damaged after line {number} ({error}). Fetch it again, or leave it out."
        ) from None


def _checked(line: str, encoding: str) -> str | BadRecord:
    if "\0" in line:
        return BadRecord("there are NUL bytes (for unmarked UTF-16, pass --encoding utf-16-le)")
    if not is_unicode(line):
        return BadRecord(f"the bytes are not {encoding} (pass the file's encoding, as in --encoding cp1252)")
    # Files joined with `cat` have a byte-order mark at the start of any line.
    return line.removeprefix("\ufeff").removesuffix("\n")


def is_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which no tokenizer takes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
