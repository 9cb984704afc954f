"""Find out how a model saw text in training: how many positions, and which token began a document."""

from collections.abc import Sequence
from typing import Any

from ..errors import DirgeoError
from ..formats import TRAINED_AS

TRAINED_AS_KEY = "dirgeo_trained_as"


def training_record(config: Any) -> dict[str, Any]:
    """Return what an export wrote into config.json about its training. It is empty for any other model."""
    match record := getattr(config, TRAINED_AS_KEY, None):
        case None:
            return {}
        case {"version": _, "fields": dict()} if isinstance(record.get("context", 0), int):
            return TRAINED_AS.upgrade(record, f"{TRAINED_AS_KEY} in config.json")
    raise DirgeoError(
        f"{TRAINED_AS_KEY} in config.json is damaged. Remove that key; the model does not need it."
    )


def trained_context(config: Any) -> int | None:
    """Return the number of positions that were trained, or None if the config does not say.

    A run can have more positions than its sequences reach. The extra positions never got a gradient.
    """
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(filter(None, (stated, training_record(config).get("context"))), default=None)


class TextEncoder:
    """Encodes the beginning of a document as training did: with what the tokenizer puts before a text.

    What the tokenizer puts after a text is left off, since a prompt does not end its document.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        text, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self.added: list[int] = whole[
            : next((i for i in range(len(whole)) if whole[i:][: len(text)] == text), 0)
        ]
        """The tokens before every text, such as a BOS."""
        self.end: int | None = next(
            (
                x
                for x in (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.bos_token_id)
                if x is not None
            ),
            None,
        )
        self.start: list[int] = self.added or ([] if self.end is None else [self.end])
        """The tokens before a document's first token. If the tokenizer adds none, this is the token that ends
        the previous document: a BOS that is defined but never added was not trained."""

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode the texts with no token around them."""
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(list(texts), **options)["input_ids"] if texts else []

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode the texts as prompts. No result is empty, and no result gets a second BOS."""
        return [
            (ids if ids[: len(self.added)] == self.added else self.added + ids) or list(self.start)
            for ids in self.bare(texts)
        ]
