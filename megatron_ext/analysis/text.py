"""Cut the user's text into the windows of tokens that a model reads."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..data.documents import Documents, HubDataset, ReadOptions
from ..errors import DirgeoError
from ..hf.as_trained import TextEncoder, trained_context
from ..redaction import redacted

DEFAULT_CONTEXT = 2048
UNSCORED = -100
WIKITEXT = HubDataset("EleutherAI/wikitext_document_level", "wikitext-2-raw-v1")
C4 = HubDataset("allenai/c4", "en")
_CHARACTERS_PER_TOKEN = 16  # a generous first guess


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: Iterable[str]
    clean: Callable[[str], str] = str
    """Turns a document into the text that the model reads. Words are counted before cleaning."""

    @classmethod
    def of(cls, documents: Documents) -> "Corpus":
        first, *others = documents.inputs
        return cls(redacted(f"{first} and {len(others)} more" if others else str(first)), documents)


def wikitext() -> Corpus:
    """WikiText-2's test articles, as lm-evaluation-harness's `wikitext` task prepares them."""
    from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

    pages = _default_documents(WIKITEXT, ReadOptions(key="page", split="test"), "--input")
    return Corpus(f"{WIKITEXT}, test", pages, lambda page: wikitext_detokenizer({"page": page}))


def c4() -> Corpus:
    """The start of C4's training text, on which Wanda's paper calibrates."""
    return Corpus(str(C4), _default_documents(C4, ReadOptions(), "--calibration"))


def _default_documents(source: HubDataset, options: ReadOptions, flag: str) -> Iterator[str]:
    try:
        yield from Documents(source, options)
    except DirgeoError as error:
        cause = str(error).splitlines()[0]
        raise DirgeoError(
            f"{cause}\ndirgeo was reading its default dataset. Pass your own files with {flag}."
        ) from error


@dataclass(frozen=True)
class Batch:
    """Windows padded on the right, where a causal model needs no mask. Each is `[windows, tokens]`."""

    inputs: Tensor
    targets: Tensor
    """The next token; `UNSCORED` for padding, and where an earlier window has predicted it."""

    @property
    def measured(self) -> Tensor:
        """Where geometry is measured: once per token, and never at a window's start.

        That position sees only itself, and models fill it with activations that would swamp a mean.
        """
        measured = self.targets != UNSCORED
        measured[:, 0] = False
        return measured


@dataclass(frozen=True)
class Text:
    name: str
    context: int
    windows: list[tuple[Tensor, Tensor]]
    tokens: int
    words: int
    whole: bool
    """False if the limit on tokens truncated the text."""

    def batches(self, size: int, device: torch.device) -> Iterator[Batch]:
        # The longest first: similar lengths need little padding, and a lack of memory shows at once.
        ordered = sorted(self.windows, key=lambda window: -len(window[0]))
        for start in range(0, len(ordered), size):
            inputs, targets = zip(*ordered[start : start + size], strict=True)
            yield Batch(
                pad_sequence(list(inputs), batch_first=True).to(device),
                pad_sequence(list(targets), batch_first=True, padding_value=UNSCORED).to(device),
            )


class Reader:
    """Cuts text into windows for one model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, context: int | None = None
    ) -> None:
        longest = trained_context(config) or context or DEFAULT_CONTEXT
        self.context = context or min(DEFAULT_CONTEXT, longest)
        if not 2 <= self.context <= longest:
            raise DirgeoError(
                f"--context is {self.context:,}, but must be between 2 and {longest:,}, the model's context "
                "length."
            )
        self.tokenizer, self._vocabulary = tokenizer, config.get_text_config().vocab_size
        if not (encoder := TextEncoder(tokenizer)).start:
            raise DirgeoError("The tokenizer has no BOS or EOS token to begin a document with. Add one.")
        self._start = encoder.start[0]
        # A model whose tokenizer adds BOS has never seen a sequence without it. Gemma fails without BOS.
        self._always_starts = bool(encoder.added)

    def text(self, corpus: Corpus, max_tokens: int) -> Text:
        """Cut `corpus` into the rolling windows of lm-evaluation-harness. Every token is predicted once."""
        windows: list[tuple[Tensor, Tensor]] = []
        tokens, words, whole = 0, 0, True
        for document in corpus.documents:
            if tokens == max_tokens:
                whole = False
                break
            cleaned = corpus.clean(document)
            ids, whole = self._encode(cleaned, max_tokens - tokens)
            share = 1 if whole else len(self.tokenizer.decode(ids)) / len(cleaned)
            words += len(re.split(r"\s+", document[: round(share * len(document))]))
            tokens += len(ids)
            windows += self._rolling_windows(ids)
        if all(len(inputs) < 2 for inputs, _ in windows):
            raise DirgeoError(f"{corpus.name} has no document of two tokens or more. Pass a longer text.")
        return Text(corpus.name, self.context, windows, tokens, words, whole)

    def packed(self, corpus: Corpus, count: int) -> Tensor:
        """Up to `count` full windows, `[windows, context]`, cut from the documents laid end to end."""
        ids: list[int] = []
        for document in corpus.documents:
            ids += [self._start, *self._encode(corpus.clean(document), count * self.context - len(ids))[0]]
            if len(ids) >= count * self.context:
                break
        if len(ids) < self.context:
            raise DirgeoError(
                f"{corpus.name} has {len(ids):,} tokens, too few for a window of {self.context:,}. "
                "Pass more text, or lower --context."
            )
        windows = torch.tensor(ids[: len(ids) - len(ids) % self.context]).view(-1, self.context)
        if self._always_starts:
            windows[:, 0] = self._start
        return windows

    def prompt(self, text: str) -> list[int]:
        """Encode `text` as a prompt, with a BOS if the tokenizer adds one."""
        return [self._start] * self._always_starts + self._encode(text, sys.maxsize)[0]

    def _encode(self, text: str, limit: int) -> tuple[list[int], bool]:
        """Return up to `limit` tokens, and whether they cover all of `text`. Read only as far as needed."""
        length = _CHARACTERS_PER_TOKEN * (limit + 64)
        while True:
            ids = self.tokenizer(text[:length], add_special_tokens=False, verbose=False)["input_ids"]
            if length >= len(text) or len(ids) > limit + 32:  # the cut may have changed the last few
                break
            length *= 2
        if (highest := max([self._start, *ids[:limit]])) >= self._vocabulary:
            raise DirgeoError(
                f"The tokenizer gives token id {highest}, but the model's vocabulary has only "
                f"{self._vocabulary} tokens. Save the model's own tokenizer into its folder."
            )
        return ids[:limit], len(ids) <= limit

    def _rolling_windows(self, ids: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each window's inputs and targets. Only the last window overlaps, so that it is full."""
        sequence = torch.tensor([self._start, *ids])
        for predicted in range(0, len(ids), self.context):
            stop = min(predicted + self.context, len(ids))
            start = max(stop - self.context, 0)
            inputs, targets = sequence[start:stop].clone(), sequence[start + 1 : stop + 1].clone()
            targets[: predicted - start] = UNSCORED
            if self._always_starts:
                inputs[0] = self._start
            yield inputs, targets
