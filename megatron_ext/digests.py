"""Identify a file or a value by its content. Moving a file keeps its digest, and rewriting it does not."""

import hashlib
import json
from pathlib import Path

_LENGTH = 16
_PLACES, _BYTES_AT_A_PLACE = 8, 4096


def digest_of(value: object) -> str:
    """Return a digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_LENGTH]


def sampled_digest(path: Path) -> str:
    """Return a digest of a file's size and a few places in it. The time does not grow with the file."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for place in range(_PLACES):
            file.seek(max(size - _BYTES_AT_A_PLACE, 0) * place // (_PLACES - 1))
            digest.update(file.read(_BYTES_AT_A_PLACE))
    return digest.hexdigest()[:_LENGTH]
