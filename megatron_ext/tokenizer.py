"""Load a Hugging Face tokenizer, and read its vocabulary size and its end token as Megatron does."""

from pathlib import Path
from typing import Any

from .errors import DirgeoError, explaining

_NAME_ONE = "Give a folder that save_pretrained wrote, or a name on the Hub that you have access to."


def resolve_tokenizer(name: str) -> str:
    """Return a folder's absolute path, or a name on the Hub as it is."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.absolute())
    if path.exists() or name.startswith(("/", ".", "~")):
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
    return tokenizer


def vocabulary_size(tokenizer: Any) -> int:
    """Count the ids. `tokenizer.vocab_size` omits added tokens, and `len(tokenizer)` any gaps between ids."""
    return max(tokenizer.get_vocab().values()) + 1


def end_of_document_id(tokenizer: Any) -> int | None:
    """Return the end-of-text token, or the separator where there is none."""
    return tokenizer.sep_token_id if tokenizer.eos_token is None else tokenizer.eos_token_id
