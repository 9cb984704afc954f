"""Load a Hugging Face tokenizer, read it as Megatron does, and check whether two tokenizers are the same."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .digests import digest_of
from .errors import DirgeoError, explaining

# Text on which tokenizers' rules for splitting and normalising differ. Stored digests depend on it.
PROBE = "It's 2024, and THEY'LL pay $1000.50.\n\n    def f(x):\treturn x  # cafe\u0301 世界"
_TOKENS_PROBED = 1000
_NAME_ONE = "Pass a folder that save_pretrained wrote, or the name of a Hub model that you can access."


def resolve_tokenizer(name: str) -> str:
    """Return a folder's absolute path, or a name on the Hub as it is."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.absolute())
    if path.exists() or name.startswith(("/", ".", "~")) or name.endswith("/"):
        raise DirgeoError(f"The tokenizer {name} is not a folder. {_NAME_ONE}")
    return name


def read_tokenizer(
    name: str | Path, trust_remote_code: bool = False, remedy: str = _NAME_ONE, **options: Any
) -> Any:
    """Load the tokenizer of a folder or a Hub name. `options` go to `AutoTokenizer`."""
    from transformers import AutoTokenizer

    with explaining(f"{name} has no tokenizer that can be read", remedy):
        tokenizer = AutoTokenizer.from_pretrained(str(name), trust_remote_code=trust_remote_code, **options)
    # From a folder with only a config.json, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= max(len(tokenizer.added_tokens_decoder), len(tokenizer.all_special_tokens)):
        raise DirgeoError(f"{name} has no tokenizer, or one with no vocabulary. {remedy}")
    if not trust_remote_code:  # or a saved copy would point to that code, and vLLM trusts the copy
        tokenizer.init_kwargs.pop("auto_map", None)
    return tokenizer


def vocabulary_size(tokenizer: Any) -> int:
    """Count the ids. `tokenizer.vocab_size` omits added tokens, and `len(tokenizer)` any gaps between ids."""
    return max(tokenizer.get_vocab().values()) + 1


def end_of_document_id(tokenizer: Any) -> int | None:
    """Return the end-of-text token, or the separator where there is none."""
    return tokenizer.sep_token_id if tokenizer.eos_token is None else tokenizer.eos_token_id


class TokenizerDigest(NamedTuple):
    """What a tokenizer does, wherever its files are and whichever library reads them."""

    size: int
    end: int | None
    """The id that ends a document."""
    tokens: str | None = None
    """A digest of each id's token. None for the null tokenizer, whose ids stand for nothing."""
    encoding: str | None = None
    """A digest of the ids of a fixed text, with any BOS. None unless transformers reads the tokenizer."""

    def difference_to(self, other: "TokenizerDigest") -> str | None:
        """Say how `other` differs, as far as both are known."""
        if self.size != other.size:
            return f"it has {other.size:,} tokens, and not {self.size:,}"
        if self.tokens and self.tokens != other.tokens:
            return "its ids stand for other tokens" if other.tokens else "its ids stand for no tokens"
        if self.end != other.end:
            return f"its end token is {other.end}, and not {self.end}"
        if self.encoding and other.encoding and self.encoding != other.encoding:
            return "it splits text in another way, or puts other special tokens around it"
        return None


@dataclass(frozen=True)
class Vocabulary:
    tokens: Mapping[int, str]
    end: int | None
    encode: Callable[[str], Sequence[int]] | None = None

    @classmethod
    def of(cls, tokenizer: Any, special_tokens: bool) -> "Vocabulary":
        """Describe a tokenizer of transformers. `special_tokens` is its `add_special_tokens`."""
        return cls(
            {number: token for token, number in tokenizer.get_vocab().items()},
            end_of_document_id(tokenizer),
            lambda text: tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False),
        )

    def digest(self, size: int | None = None) -> TokenizerDigest:
        """Return the digest. With `size`, use only the first `size` tokens, and not those added later."""
        whole = max(self.tokens) + 1
        tokens = [str(self.tokens.get(number)) for number in range(min(size or whole, whole))]
        words = re.findall("[A-Za-z]+", " ".join(tokens[:: len(tokens) // _TOKENS_PROBED + 1]))
        ids = None
        # A tokenizer that has no token for unknown text raises a bare Exception.
        with suppress(Exception):
            ids = self.encode and list(self.encode(f"{PROBE} {' '.join(words)} {''.join(words)}"))
        return TokenizerDigest(len(tokens), self.end, digest_of(tokens), digest_of(ids) if ids else None)
