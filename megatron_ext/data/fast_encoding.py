"""Encode with `fastokens`, which is many times as fast as `tokenizers`, and check that the ids are the same.

`tokenizers` defines the ids. `fastokens` is used only for byte-level BPE, for which the tests compare the two
libraries over all of Unicode. The libraries are also compared on difficult text before the first use, and on
a sample of every batch.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy
import tokenizers

from ..tokenizer import PROBE

type Flat = tuple[numpy.ndarray, numpy.ndarray]
"""The ids of some documents end to end, and their lengths."""

_CONTRACTIONS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "GPT-2": None,  # which is built into the ByteLevel step
    "Llama 3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "Qwen": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "gpt-oss": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",
}
"""The patterns that split text into words. The tests compare the two libraries on each pattern."""

_LONG_S = "'\u017f"  # `tokenizers` reads this as the contraction 's, and fastokens does not
_SAMPLED_DOCUMENTS, _SAMPLED_CHARS = 4, 1024
_HARD_TEXT = (
    *(PROBE, " a", "a ", "\r\n \n\t x \x85\xa0\u2028\u3000y", " " * 300 + "a" * 300 + "\n" * 300 + "1" * 301),
    "I'M ǅa aB İ Ⅷ ½ ٣٤٥٦ A\u030a\u0323 \u212b \u1100\u1161 हिन्दी ไทย 👩\u200d💻 \ufeff\ufffd //\n",
)
_AROUND_ADDED_TOKENS = "{0}", "a{0}b {0} c\n{0}\n{0}{0}  {0}  "


class OtherIdsError(Exception):
    """`fastokens` differs from `tokenizers` on real text, so its earlier results cannot be trusted."""


class FastEncoding:
    def __init__(self, fast: Any, reference: tokenizers.Tokenizer, special_tokens: bool) -> None:
        self._fast, self._reference, self._special_tokens = fast, reference, special_tokens

    @classmethod
    def of(cls, reference: tokenizers.Tokenizer, special_tokens: bool) -> "FastEncoding | None":
        """Return None for a tokenizer that `fastokens` is not known to match."""
        from fastokens import Tokenizer

        stored = reference.to_str()
        if not _is_byte_level_bpe(json.loads(stored)):
            return None
        try:
            encoding = cls(Tokenizer.from_json_str(stored), reference, special_tokens)
        except ValueError:  # fastokens does not support a part of this tokenizer
            return None
        added = (token.content for token in reference.get_added_tokens_decoder().values())
        hard = [*_HARD_TEXT, *(form.format(token) for token in added for form in _AROUND_ADDED_TOKENS)]
        return encoding if encoding._agrees_on(hard) else None

    def encode(self, texts: list[str]) -> Flat:
        step = -(-len(texts) // _SAMPLED_DOCUMENTS)
        if not self._agrees_on([text[:_SAMPLED_CHARS] for text in texts[::step]]):
            raise OtherIdsError
        return self._unchecked(texts)

    def _agrees_on(self, texts: list[str]) -> bool:
        return all(map(numpy.array_equal, self._unchecked(texts), self._by_reference(texts)))

    def _unchecked(self, texts: list[str]) -> Flat:
        ids, lengths = zip(*self._pieces(texts), strict=True)
        return numpy.concatenate(ids), numpy.concatenate(lengths)

    def _pieces(self, texts: list[str]) -> Iterator[Flat]:
        """Encode a batch in pieces. Halve it until each document that fastokens cannot encode is alone."""
        if flat := self._by_fastokens(texts):
            yield flat
        elif len(texts) == 1:
            yield self._by_reference(texts)
        else:
            yield from self._pieces(texts[: len(texts) // 2])
            yield from self._pieces(texts[len(texts) // 2 :])

    def _by_fastokens(self, texts: list[str]) -> Flat | None:
        if any(_LONG_S in text for text in texts):
            return None
        try:
            ids, offsets = self._fast.encode_batch_flat(texts, self._special_tokens)
        except ValueError:  # it refuses a byte that has no token, which `tokenizers` leaves out
            return None
        return numpy.frombuffer(ids, "<i4"), numpy.diff(numpy.frombuffer(offsets, "<i8"))

    def _by_reference(self, texts: list[str]) -> Flat:
        return encode_with(self._reference, texts, self._special_tokens)


def encode_with(tokenizer: tokenizers.Tokenizer, texts: list[str], special_tokens: bool) -> Flat:
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
    return flattened([encoding.ids for encoding in encodings])


def flattened(documents: list[list[int]]) -> Flat:
    ids = numpy.concatenate([numpy.array(document, numpy.int32) for document in documents])
    return ids, numpy.array([len(document) for document in documents])


def _is_byte_level_bpe(stored: dict[str, Any]) -> bool:
    model, splitters = stored["model"], _steps(stored["pre_tokenizer"], "pretokenizers")
    return (
        model["type"] == "BPE"
        and not any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")))
        and {step["type"] for step in _steps(stored["normalizer"], "normalizers")} <= {"NFC"}
        and _is_tested_split(splitters)
    )


def _is_tested_split(steps: list[dict[str, Any]]) -> bool:
    match steps:
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return pattern in PATTERNS.values()
    return False


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])
