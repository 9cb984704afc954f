"""Encode text as Megatron's `HuggingFaceTokenizer` does, in a form that is cheap to pickle."""

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy
import tokenizers

from ..errors import DirgeoError
from ..tokenizer import TokenizerDigest, Vocabulary, end_of_document_id, read_tokenizer, vocabulary_size
from .fast_encoding import FastEncoding, Flat, encode_with, flattened


class Encoded(NamedTuple):
    """The documents' concatenated ids, their lengths, and how many were dropped for having no tokens."""

    ids: numpy.ndarray
    lengths: numpy.ndarray
    empty: int


@dataclass
class Encoder:
    pickled_tokenizer: bytes
    """A bare `tokenizers.Tokenizer` wherever that gives the same ids. Only the workers unpickle it."""
    vocab_size: int
    special_tokens: bool
    # What the tokenizer itself puts around each document, and what is appended after that.
    before: list[int]
    after: list[int]
    appended: list[int]
    digest: TokenizerDigest
    uses_fastokens: bool = True
    _has_encoded: bool = False

    def encode(self, texts: list[str]) -> Encoded:
        ids, lengths = self._ids(texts)
        has_text = lengths > len(self.before) + len(self.after)
        if not has_text.all():
            ids, lengths = ids[has_text.repeat(lengths)], lengths[has_text]
        for token in self.appended:
            ids, lengths = numpy.insert(ids, lengths.cumsum(), token), lengths + 1
        return Encoded(ids, lengths, len(texts) - len(lengths))

    def _ids(self, texts: list[str]) -> Flat:
        if not isinstance(self._tokenizer, tokenizers.Tokenizer):
            encodings = self._tokenizer(texts, add_special_tokens=self.special_tokens, verbose=False)
            return flattened(encodings.input_ids)
        # Loading fastokens takes longer than encoding one batch without it.
        is_worth_it, self._has_encoded = self._has_encoded, True
        if is_worth_it and self.uses_fastokens and self._fast:
            return self._fast.encode(texts)
        return encode_with(self._tokenizer, texts, self.special_tokens)

    @cached_property
    def _tokenizer(self) -> Any:
        return pickle.loads(self.pickled_tokenizer)

    @cached_property
    def _fast(self) -> FastEncoding | None:
        return FastEncoding.of(self._tokenizer, self.special_tokens)


def load_encoder(name: str, append_eod: bool, special_tokens: bool, trust_remote_code: bool) -> Encoder:
    tokenizer = read_tokenizer(name, trust_remote_code)
    before, after = _own_tokens(tokenizer) if special_tokens else ([], [])
    eod = end_of_document_id(tokenizer)
    if append_eod and eod is None:
        raise DirgeoError(
            f"The tokenizer {name} has no end-of-text token to end documents with.\n"
            "Save a copy with `eos_token` set and train with that copy, or pass --no-append-eod."
        )
    return Encoder(
        digest=Vocabulary.of(tokenizer, special_tokens).digest(),
        pickled_tokenizer=pickle.dumps(_lightest_equivalent(tokenizer)),
        vocab_size=vocabulary_size(tokenizer),
        special_tokens=special_tokens,
        before=before,
        after=after,
        appended=[eod] if append_eod and eod is not None and eod not in after else [],
    )


def _own_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer adds before a text and after it."""
    probe = tokenizer("a 1", return_special_tokens_mask=True)
    text_at = [index for index, added in enumerate(probe.special_tokens_mask) if not added]
    if not text_at:
        return probe.input_ids, []
    return probe.input_ids[: text_at[0]], probe.input_ids[text_at[-1] + 1 :]


def _lightest_equivalent(tokenizer: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    stock = all(
        getattr(type(tokenizer), method) is getattr(PreTrainedTokenizerFast, method)
        for method in ("__call__", "_encode_plus")
    )
    # Pickling the backend loses its setting for `split_special_tokens`.
    if not stock or tokenizer.split_special_tokens:
        return tokenizer
    backend = tokenizer.backend_tokenizer
    # Some tokenizer.json files ask for these, and transformers turns them off on each call.
    backend.no_truncation()
    backend.no_padding()
    return backend
