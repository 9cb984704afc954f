"""Make the ladder's tokens from the Python source files that are installed on this machine.

A GPU machine has hundreds of megabytes of them, so the ladder needs no download.
"""

import hashlib
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megatron_ext import DirgeoError
from megatron_ext.demo.corpus import write_tokens
from megatron_ext.files import staged

VOCABULARY = 8192
VALIDATION_SHARE = 0.01
MOST_EPOCHS = 4
SHORTEST_DOCUMENT, LONGEST_FILE, LONGEST_LINE = 200, 200_000, 400
"""In characters. The two upper limits leave out generated tables."""
_DEFINITION = re.compile(r"(?m)^(?= {0,4}(?:def|class) )")


def write_corpus(folder: Path, characters: int) -> None:
    """Write a tokenizer and the tokens. The same installed packages give the same bytes.

    `characters` is enough text for one epoch of the longest run. With less, that run repeats the text.
    """
    documents, total = [], 0
    for document in _documents():
        documents.append(document)
        if (total := total + len(document)) >= characters:
            break
    if total < characters / MOST_EPOCHS:
        raise DirgeoError(
            f"This Python has {total:,} characters of source, and the ladder needs at least "
            f"{characters // MOST_EPOCHS:,}. Install more packages."
        )
    random.Random(0).shuffle(documents)  # otherwise validation gets only the last files, which lose most
    held_out = max(round(len(documents) * VALIDATION_SHARE), 1)
    with staged(folder) as draft:
        write_tokens(documents[held_out:], documents[:held_out], draft, VOCABULARY, workers=None)


def _documents() -> Iterator[str]:
    """Yield the files in a fixed random order, without the definitions that an earlier file has.

    Packages copy much code, and a copy in the validation set would reward a model for memorizing.
    """
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = {path for root in roots for path in root.rglob("*.py") if path.is_file()}
    seen: set[str] = set()
    for path in sorted(paths, key=lambda path: hashlib.sha256(bytes(path)).digest()):
        text = path.read_text(encoding="utf-8", errors="ignore").replace("\0", "")
        if len(text) > LONGEST_FILE or any(len(line) > LONGEST_LINE for line in text.splitlines()):
            continue
        new = [part for part in dict.fromkeys(_DEFINITION.split(text)) if part not in seen]
        seen.update(new)
        if len(document := "".join(new)) >= SHORTEST_DOCUMENT:
            yield document
