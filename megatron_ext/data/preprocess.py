"""Tokenize documents into the `.bin` and `.idx` files that Megatron trains on.

result = preprocess(["corpus.jsonl.gz"], "openai-community/gpt2", "data/corpus")
result.outputs[0].prefix, result.training_flags
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

from .. import log
from ..errors import DirgeoError
from ..files import sole_writer, staged
from ..shard_record import SUFFIX, ShardRecord
from ..tokenizer import resolve_tokenizer
from .documents import Documents
from .encoder import Encoded, Encoder
from .fast_encoding import OtherIdsError
from .sources import LocalInput, ReadOptions, Source
from .workers import encode_in_order, load_quickly
from .writer import INDEX_MAGIC, token_dtype, write_dataset

__all__ = ["Output", "Preprocessed", "preprocess"]

_BATCH_CHARS = 1 << 18
_BATCH_DOCUMENTS = 4096
# A single process reads and writes, and it cannot keep many more workers busy.
_MOST_DEFAULT_WORKERS = 16


@dataclass
class Output:
    """One pair of files, `prefix` + .bin and .idx. `empty` and `bad` count the documents left out."""

    prefix: Path
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    bad: int = 0
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Preprocessed:
    """What `preprocess` wrote, and the flags that train on it."""

    outputs: list[Output]
    vocab_size: int
    dtype: str
    ids_before_document: list[int]
    ids_after_document: list[int]
    training_flags: list[str]


type OnProgress = Callable[[Output, float | None], None]


def preprocess(
    sources: Source | Iterable[Source],
    tokenizer: str | os.PathLike[str],
    output_prefix: str | os.PathLike[str],
    *,
    options: ReadOptions | None = None,
    keys: Sequence[str] = (),
    append_eod: bool = True,
    special_tokens: bool = True,
    trust_remote_code: bool = False,
    workers: int | None = None,
    fastokens: bool = True,
    overwrite: bool = False,
    on_progress: OnProgress = lambda output, fraction: None,
) -> Preprocessed:
    """Tokenize text into Megatron's `.bin` and `.idx` files, as `dirgeo preprocess` does.

    Args:
        sources: files, patterns, `save_to_disk` folders or `HubDataset`s, which are read in this order.
        tokenizer: a folder or a Hub name.
        output_prefix: the files are named `{output_prefix}_{key}_document.{bin,idx}`.
        options: how to read the sources.
        keys: the JSON keys or columns. Each gets its own pair of files. By default it is `options.key`.
        append_eod: end each document with the end-of-text token.
        special_tokens: keep the tokens that the tokenizer itself adds, such as a BOS.
        trust_remote_code: let the tokenizer run its own code.
        workers: processes that encode. By default there is one per core, up to 16. The number does not
            affect the files.
        fastokens: encode with fastokens where it is known to give the same ids.
        overwrite: replace earlier token files.
        on_progress: is called after each batch, with the counts so far and the fraction of the input that has
            been read. The fraction is None if the input's size is unknown.

    Raises:
        DirgeoError: if a source or the tokenizer cannot be read, a record is bad, or the files cannot be
            written. Earlier output stays as it was.
    """
    workers = _worker_count(workers)
    tokenizer = resolve_tokenizer(os.fspath(tokenizer))
    readers = _readers(Documents(sources, options), keys)
    load = partial(load_quickly, tokenizer, append_eod, special_tokens, trust_remote_code)
    flags = _tokenizer_flags(tokenizer, special_tokens, trust_remote_code)
    tokenize = partial(_tokenize, readers, load, flags, output_prefix, workers, overwrite, on_progress)
    try:
        return tokenize(fastokens)
    except OtherIdsError:
        fault = "dirgeo's fast tokenizer, fastokens, disagrees with your tokenizer on a sample of this text"
        if pipe := _pipe_among(readers[0]):
            raise DirgeoError(
                f"{fault}. dirgeo cannot retry without fastokens, because {pipe} is a pipe or a device and "
                "cannot be read twice. Run the command again with --no-fastokens."
            ) from None
        log.warn(f"{fault}. Starting again without fastokens. This is slower.")
        return tokenize(False)


def _tokenize(
    readers: list[Documents],
    load: Callable[[], Encoder],
    tokenizer_flags: list[str],
    output_prefix: str | os.PathLike[str],
    workers: int,
    overwrite: bool,
    on_progress: OnProgress,
    fastokens: bool,
) -> Preprocessed:
    outputs = [
        Output(Path(f"{os.fspath(output_prefix)}_{reader.options.key}_document").expanduser().absolute())
        for reader in readers
    ]
    with ExitStack() as stack:
        for output in outputs:  # without a lock, one run's tokens could get another run's index
            stack.enter_context(sole_writer(output.prefix))
            _refuse_other_files(output)
        # The stack unwinds backwards, so each index appears after its tokens and their record.
        # A record without its tokens is useless, so it is replaced even without --overwrite.
        files = {".idx": overwrite, ".bin": overwrite, SUFFIX: True}
        drafts = [
            [
                stack.enter_context(staged(_file(output, suffix), replaces))
                for suffix, replaces in files.items()
            ]
            for output in outputs
        ]
        # Most mistakes show in the first batch, so it is read before the slow imports.
        streams = [_started(_batches(stack.enter_context(closing(iter(r)))), r) for r in readers]
        encoder = replace(load(), uses_fastokens=fastokens)
        dtype = token_dtype(encoder.vocab_size)
        record = ShardRecord(encoder.digest, tokenizer_flags)
        for reader, batches, output, draft in zip(readers, streams, outputs, drafts, strict=True):
            idx, tokens, record_path = draft
            with closing(encode_in_order(encoder, batches, workers)) as encoded:
                _write(_counted(encoded, reader, output, on_progress), output, tokens, idx, dtype)
            record.write(record_path, tokens)
        _retire_previous(outputs, overwrite)
    flags = ["--data-path", *(str(output.prefix) for output in outputs), *record.tokenizer_flags]
    after = encoder.after + encoder.appended
    return Preprocessed(outputs, encoder.vocab_size, dtype, encoder.before, after, flags)


def _worker_count(workers: int | None) -> int:
    if workers is None:
        return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)
    if workers < 1:
        raise DirgeoError(f"--workers must be at least 1, not {workers}.")
    return workers


def _readers(documents: Documents, keys: Sequence[str]) -> list[Documents]:
    keys = list(dict.fromkeys(keys or [documents.options.key]))
    if len(keys) > 1 and (pipe := _pipe_among(documents)):
        raise DirgeoError(
            f"dirgeo reads the input once for each JSON key, but {pipe} can be read only once. Give only "
            "one key."
        )
    sources = [source.path if isinstance(source, LocalInput) else source for source in documents.inputs]
    return [Documents(sources, replace(documents.options, key=key)) for key in keys]


def _pipe_among(documents: Documents) -> Path | None:
    paths = (source.path for source in documents.inputs if isinstance(source, LocalInput))
    return next((path for path in paths if not (path.is_file() or path.is_dir())), None)


def _file(output: Output, suffix: str) -> Path:
    return Path(f"{output.prefix}{suffix}")


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_CHARS or len(batch) == _BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _started(batches: Iterator[list[str]], reader: Documents) -> Iterator[list[str]]:
    if (first := next(batches, None)) is None:
        advice = f"The first bad record is {reader.problems[0]}." if reader.problems else "Check the input."
        raise DirgeoError(f"The input has no documents ({reader.empty} empty, {reader.bad} bad).\n{advice}")
    return chain([first], batches)


def _counted(
    batches: Iterable[Encoded], reader: Documents, output: Output, on_progress: OnProgress
) -> Iterator[Encoded]:
    without_tokens = 0
    for batch in batches:
        yield batch
        without_tokens += batch.empty
        output.documents += len(batch.lengths)
        output.tokens += len(batch.ids)
        output.empty, output.bad, output.problems = reader.empty + without_tokens, reader.bad, reader.problems
        on_progress(output, reader.fraction_read)
    if not output.documents:
        raise DirgeoError("The tokenizer found no tokens in any document. Check that it suits the text.")


def _write(batches: Iterable[Encoded], output: Output, bin_path: Path, idx_path: Path, dtype: str) -> None:
    try:
        write_dataset(batches, bin_path, idx_path, dtype)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DirgeoError(
            f"Cannot write {output.prefix}: {error.strerror}. Make room, or choose another --output-prefix."
        ) from None


def _refuse_other_files(output: Output) -> None:
    """Refuse existing output files that are not token files, or that changed after their record was written.

    Token files of earlier releases have no record, and the same bytes as those of Megatron's own tool.
    """
    index, tokens = _file(output, ".idx"), _file(output, ".bin")
    has_record = _file(output, SUFFIX).exists()
    if index.is_file():
        with index.open("rb") as file:
            is_ours = file.read(len(INDEX_MAGIC)) == INDEX_MAGIC
        is_ours &= not (has_record and tokens.is_file()) or ShardRecord.read(output.prefix) is not None
    else:  # a run that is killed between its renames leaves a record, and no index
        is_ours = not index.exists() and (has_record or not tokens.exists())
    if not is_ours:
        raise DirgeoError(
            f"--overwrite does not replace {output.prefix}.bin and .idx, because dirgeo did not write them "
            "or they have changed since. Move them, or choose another --output-prefix."
        )


def _retire_previous(outputs: list[Output], overwrite: bool) -> None:
    for output in outputs:
        _refuse_other_files(output)
    # Stock Megatron finds its cached sample indices by the data's path, and would apply them to new data.
    for output in outputs:
        for cached in (output.prefix / "cache" / "GPTDataset_indices").glob("*-GPTDataset-*"):
            cached.unlink()
    # After a stop between the two renames, an old index would describe the new tokens.
    for output in outputs if overwrite else []:
        _file(output, ".idx").resolve().unlink(missing_ok=True)


def _tokenizer_flags(tokenizer: str, special_tokens: bool, remote_code: bool) -> list[str]:
    return [
        *("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", tokenizer),
        *([] if special_tokens else ["--tokenizer-hf-no-include-special-tokens"]),
        *(["--trust-remote-code"] if remote_code else []),
    ]
