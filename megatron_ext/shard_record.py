"""Record beside a pair of token files which tokenizer made them. Megatron's format has no room for that."""

import json
from dataclasses import dataclass
from pathlib import Path

from .digests import sampled_digest
from .errors import explaining
from .formats import SHARD
from .redaction import redacted
from .tokenizer import TokenizerDigest

SUFFIX = ".dirgeo"
"""Not .json, because `dirgeo preprocess` would read such a file as text if it were given this folder."""


@dataclass(frozen=True)
class ShardRecord:
    tokenizer: TokenizerDigest
    tokenizer_flags: list[str]
    """The launch script's flags that selected the tokenizer when the files were made."""

    def write(self, path: Path, tokens: Path) -> None:
        """Write the record of the .bin file `tokens` to `path`."""
        content = {
            "tokens": sampled_digest(tokens),
            "tokenizer": self.tokenizer._asdict(),
            "tokenizer_flags": redacted(self.tokenizer_flags),
        }
        path.write_text(json.dumps(SHARD.stamp(content), indent=2) + "\n")

    @classmethod
    def read(cls, prefix: str | Path) -> "ShardRecord | None":
        """Read the record. Return None if another tool made the token files, or overwrote them later."""
        if not (path := Path(f"{prefix}{SUFFIX}")).exists():
            return None
        with explaining(
            f"{path} is damaged", "Copy it again, or delete it.", (ValueError, LookupError, TypeError)
        ):
            stored = SHARD.upgrade(json.loads(path.read_bytes()), path)
            if stored["tokens"] != sampled_digest(Path(f"{prefix}.bin")):
                return None
            return cls(TokenizerDigest(**stored["tokenizer"]), stored["tokenizer_flags"])
