"""Tokenize text into the .bin and .idx files that Megatron trains on.

Reads JSON Lines and text (plain, .gz or .zst), Parquet, and Hugging Face datasets.
"""

import argparse
import shlex
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..data.sources import ReadOptions
from . import console
from .text_flags import add_text_flags, read_options, text_sources

if TYPE_CHECKING:
    from ..data.preprocess import Output, Preprocessed

_SECONDS_BETWEEN_LOG_LINES = 30
_FEW_DOCUMENTS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    add_text_flags(group, ReadOptions(), required=True)
    group.add_argument(
        "--json-keys",
        nargs="+",
        default=[ReadOptions.key],
        metavar="KEY",
        help=f"the key or column with the text; each gets its own output (default: {ReadOptions.key})",
    )

    group = parser.add_argument_group("tokenizer")
    group.add_argument(
        "--tokenizer",
        "--tokenizer-model",
        required=True,
        metavar="NAME_OR_DIR",
        help="a Hugging Face tokenizer",
    )
    group.add_argument("--tokenizer-type", type=_tokenizer_type, help=argparse.SUPPRESS)
    group.add_argument(
        "--append-eod",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="end each document with the end-of-text token (default: on)",
    )
    group.add_argument(
        "--no-special-tokens",
        "--tokenizer-hf-no-include-special-tokens",
        action="store_false",
        dest="special_tokens",
        help="leave out the tokens that the tokenizer itself adds, such as Llama's BOS",
    )
    group.add_argument("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")

    group = parser.add_argument_group("output")
    group.add_argument("--output-prefix", required=True, metavar="P", help="writes P_text_document.{bin,idx}")
    group.add_argument("--overwrite", action="store_true", help="replace existing output")
    group.add_argument("--workers", type=int, metavar="N", help="default: one a core, up to 16")
    group.add_argument(
        "--log-interval",
        type=int,
        metavar="N",
        help=f"documents between progress lines in a log (default: every {_SECONDS_BETWEEN_LOG_LINES} s)",
    )


def _tokenizer_type(name: str) -> str:
    if name != "HuggingFaceTokenizer":
        raise argparse.ArgumentTypeError(
            "only HuggingFaceTokenizer is supported. Name its Hugging Face form, as in "
            "--tokenizer openai-community/gpt2 for GPT2BPETokenizer."
        )
    return name


def run(args: argparse.Namespace) -> None:
    from ..data.preprocess import preprocess

    with _Progress(args.log_interval) as progress:
        result = preprocess(
            text_sources(args),
            args.tokenizer,
            args.output_prefix,
            options=read_options(args, args.json_keys[0], args.dataset_split),
            keys=args.json_keys,
            append_eod=args.append_eod,
            special_tokens=args.special_tokens,
            trust_remote_code=args.trust_remote_code,
            workers=args.workers,
            overwrite=args.overwrite,
            on_progress=progress.update,
        )
    for output in result.outputs:
        _warn(output)
    if args.json:
        console.print_json(asdict(result))
    else:
        _print_summary(result)


class _Progress:
    """A bar on a terminal. A batch job's log would show that only at the end, so it gets lines."""

    def __init__(self, log_interval: int | None) -> None:
        self._bar = console.progress()
        self._bar.live.transient = True
        self._task = self._bar.add_task("Starting", total=None)
        self._log_interval = log_interval
        self._start = time.monotonic()
        self._last_line = 0

    def __enter__(self) -> "_Progress":
        if sys.stderr.isatty():
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            self._bar.stop()

    def update(self, output: "Output", fraction: float | None) -> None:
        counts = f"{output.documents:,} documents, {output.tokens:,} tokens"
        self._bar.update(self._task, description=counts, completed=fraction, total=fraction and 1)
        seconds = int(time.monotonic() - self._start)
        line = (
            output.documents // self._log_interval
            if self._log_interval
            else seconds // _SECONDS_BETWEEN_LOG_LINES
        )
        if line != self._last_line and not sys.stderr.isatty():
            self._last_line = line
            console.note(f"{seconds} s: {counts}" + (f", {fraction:.0%} read" if fraction else ""))


def _warn(output: "Output") -> None:
    for problem in output.problems:
        console.note(f"Skipped {problem}.")
    if unlisted := output.bad - len(output.problems):
        console.note(f"Skipped {unlisted:,} more.")
    if output.documents < _FEW_DOCUMENTS:
        console.note(
            f"Megatron's --split divides whole documents, and {output.prefix.name} has {output.documents}, "
            "so a validation set may come out empty. For a text file, see --text-unit."
        )


def _print_summary(result: "Preprocessed") -> None:
    console.print_table(
        ["output (.bin, .idx)", "documents", "tokens", "empty", "bad", "dtype"],
        [
            [o.prefix.name, *(f"{n:,}" for n in (o.documents, o.tokens, o.empty, o.bad)), result.dtype]
            for o in result.outputs
        ],
    )
    layout = " ".join(map(str, [*result.ids_before_document, "<text>", *result.ids_after_document]))
    print(f"Each document is stored as: {layout}\nTrain on it with:\n  {shlex.join(result.training_flags)}")
