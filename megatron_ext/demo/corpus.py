"""Make the demo's text, tokenizer and held-out task, without downloading anything."""

import json
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ..data.documents import Documents, ReadOptions
from ..data.preprocess import preprocess
from ..errors import DirgeoError

VOCABULARY = 2048
END_OF_TEXT = "<|endoftext|>"
PASSAGE_CHARS = 2000
# Enough for every split to fill its batches, and no more than a few minutes of training can read.
FEWEST_CHARS, MOST_CHARS = 100_000, 6_000_000
HELD_OUT_PASSAGES = 32
TOKENIZER_DOCUMENTS = 6000
"""Enough documents to train a small vocabulary. The demo never has more."""
QUERY_CHARS, CHOICE_CHARS, CHOICES, SHUFFLES = 240, 24, 4, 30


@dataclass(frozen=True)
class DemoCorpus:
    tokenizer: Path
    training: Path
    validation: Path
    """Like `training`, the prefix of an indexed dataset."""
    task: Path
    prompt: str


def read_passages(sources: Sequence[Path]) -> list[str]:
    """Read the user's text, or else Python's docs and source, as shuffled passages of about equal size."""
    texts = Documents(sources, ReadOptions(text_unit="line")) if sources else _python_texts()
    passages = list(_passages(texts))
    if (size := sum(map(len, passages))) < FEWEST_CHARS:
        raise DirgeoError(
            f"The text has {size:,} characters and the demo needs {FEWEST_CHARS:,}. Pass a longer --text."
        )
    random.Random(0).shuffle(passages)
    return passages


def build_corpus(passages: list[str], folder: Path) -> DemoCorpus:
    """Write a tokenizer, training and validation tokens, and a held-out task into a new folder."""
    held_out = min(HELD_OUT_PASSAGES, len(passages) // 5)
    validation, training = passages[:held_out], passages[held_out:]
    tokenizer, prefixes = write_tokens(training, validation, folder, VOCABULARY, workers=1)
    questions = _questions(validation, tokenizer)
    task = _write_lines(folder / "continuation.jsonl", questions)
    return DemoCorpus(folder / "tokenizer", prefixes[0], prefixes[1], task, validation[0][:80])


def write_tokens(
    training: list[str], validation: list[str], folder: Path, vocabulary: int, workers: int | None
) -> tuple[Tokenizer, list[Path]]:
    """Train a tokenizer, and write it and both datasets into a new folder.

    Return the tokenizer and the prefixes of the datasets.
    """
    folder.mkdir(parents=True)
    tokenizer = _train_tokenizer(training[:TOKENIZER_DOCUMENTS], folder / "tokenizer", vocabulary)
    prefixes = []
    for name, texts in ("training", training), ("validation", validation):
        source = _write_lines(folder / f"{name}.jsonl", ({"text": text} for text in texts))
        written = preprocess(source, folder / "tokenizer", folder / name, workers=workers)
        prefixes.append(written.outputs[0].prefix)
    return tokenizer, prefixes


def _python_texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield path.read_text(encoding="utf-8", errors="replace")


def _passages(texts: Iterable[str]) -> Iterator[str]:
    """Cut the texts into passages, at the end of a line where possible."""
    pending, total = "", 0
    for text in texts:
        pending += f"{text}\n"
        start = 0
        while len(pending) - start >= PASSAGE_CHARS:
            end = pending.rfind("\n", start + PASSAGE_CHARS // 2, start + PASSAGE_CHARS) + 1
            passage = pending[start : end or start + PASSAGE_CHARS]
            start, total = start + len(passage), total + len(passage)
            yield passage
            if total >= MOST_CHARS:
                return
        pending = pending[start:]
    if pending.strip():
        yield pending


def _train_tokenizer(texts: list[str], folder: Path, vocabulary: int) -> Tokenizer:
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_OF_TEXT).save_pretrained(folder)
    return tokenizer


def _questions(passages: list[str], tokenizer: Tokenizer) -> list[dict[str, object]]:
    """Make questions about the order of the next words. The model is too small to distinguish topics."""
    chance = random.Random(0)
    questions: list[dict[str, object]] = []
    for text in passages:
        for start in range(0, len(text) - 2 * QUERY_CHARS, 2 * QUERY_CHARS):
            cut = _word_end(text, start + QUERY_CHARS)
            query, answer = text[start:cut], text[cut : cut + CHOICE_CHARS].strip()
            choices = _reorderings(query, answer, tokenizer, chance)
            if query.strip() and len(choices) == CHOICES - 1:
                choices.insert(gold := chance.randrange(CHOICES), answer)
                questions.append({"query": query, "choices": choices, "gold": gold})
    if not questions:
        raise DirgeoError(
            "The text repeats itself too much to make a task from. Pass more varied text to --text."
        )
    return questions


def _reorderings(query: str, answer: str, tokenizer: Tokenizer, chance: random.Random) -> list[str]:
    """Return shuffled versions of the answer that have its length, in characters and in tokens.

    Shuffled text usually takes more tokens, and any model prefers the choice with fewer tokens.
    """
    prompt = query if query[-1:].isspace() else f"{query} "

    def size(choice: str) -> tuple[int, int]:
        return len(choice), len(tokenizer.encode(prompt + choice))

    spaced = f" {answer}" if " " in answer else answer  # so that the first word can move like the others
    pieces, wanted = re.findall(r"\s*(?:\w{1,12}|[^\w\s]+)", spaced), size(answer)
    shuffled = dict.fromkeys("".join(chance.sample(pieces, len(pieces))).strip() for _ in range(SHUFFLES))
    return list(islice((text for text in shuffled if text != answer and size(text) == wanted), CHOICES - 1))


def _word_end(text: str, start: int) -> int:
    """Find where to cut: at a space if one is near, since the harness puts a space before each choice."""
    space = text.find(" ", start, start + CHOICE_CHARS)
    return len(text[:space].rstrip(" ")) if space >= 0 else start


def _write_lines(path: Path, records: Iterable[object]) -> Path:
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path
