"""Tokenize text into the .bin and .idx files that Megatron trains on.

Reads JSON Lines and text (plain, .gz or .zst), Parquet, and Hugging Face datasets.
"""

import argparse
import shlex
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from ...data.sources import ReadOptions
from ..shared import console
from ..shared.progress import SECONDS_BETWEEN_LINES, ProgressDisplay
from ..shared.text_flags import add_text_flags, read_options, text_sources

if TYPE_CHECKING:
    from ...data.preprocess import Output, Preprocessed

_FEW_DOCUMENTS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    add_text_flags(group, ReadOptions(), required=True)
    about_keys = f"the key or column with the text; each gets its own output (default: {ReadOptions.key})"
    group.add_argument("--json-keys", nargs="+", default=[ReadOptions.key], metavar="KEY", help=about_keys)

    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer", "--tokenizer-model", required=True, metavar="NAME_OR_DIR", help="from Hugging Face")
    add("--tokenizer-type", type=_tokenizer_type, help=argparse.SUPPRESS)
    about_eod = "end each document with the end-of-text token (default: on)"
    add("--append-eod", action=argparse.BooleanOptionalAction, default=True, help=about_eod)
    add(
        "--no-special-tokens",
        "--tokenizer-hf-no-include-special-tokens",
        action="store_false",
        dest="special_tokens",
        help="leave out the tokens that the tokenizer itself adds, such as Llama's BOS",
    )
    add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    about_fast = (
        "encode with the tokenizer itself, never with fastokens. This is slower, and gives the same ids"
    )
    add("--no-fastokens", action="store_false", dest="fastokens", help=about_fast)

    add = parser.add_argument_group("output").add_argument
    add("--output-prefix", required=True, metavar="P", help="writes P_text_document.{bin,idx}")
    add("--overwrite", action="store_true", help="replace earlier token files")
    add("--workers", type=int, metavar="N", help="default: one per core, up to 16")
    about_log = f"documents between progress lines in a log (default: every {SECONDS_BETWEEN_LINES} s)"
    add("--log-interval", type=int, metavar="N", help=about_log)


def _tokenizer_type(name: str) -> str:
    if name != "HuggingFaceTokenizer":
        raise argparse.ArgumentTypeError(
            "only HuggingFaceTokenizer is supported. Pass the equivalent Hugging Face tokenizer. For "
            "GPT2BPETokenizer, that is --tokenizer openai-community/gpt2."
        )
    return name


def run(args: argparse.Namespace) -> None:
    from ...data.preprocess import preprocess

    with ProgressDisplay() as progress:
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
            fastokens=args.fastokens,
            overwrite=args.overwrite,
            on_progress=partial(_show, progress, args.log_interval),
        )
    for output in result.outputs:
        _warn(output)
    if args.json:
        console.print_json(asdict(result))
    else:
        _print_summary(result)


def _show(progress: ProgressDisplay, log_interval: int | None, output: "Output", done: float | None) -> None:
    text = f"{output.documents:,} documents, {output.tokens:,} tokens" + (
        f", {done:.0%} read" if done else ""
    )
    progress.show(output.prefix, text, done, output.documents // log_interval if log_interval else None)


def _warn(output: "Output") -> None:
    for problem in output.problems:
        console.note(f"Skipped {problem}.")
    if unlisted := output.bad - len(output.problems):
        console.note(f"Skipped {unlisted:,} more.")
    if output.documents < _FEW_DOCUMENTS:
        console.note(
            f"Megatron's --split never cuts a document, and {output.prefix.name} has only "
            f"{output.documents}. The validation set may therefore be empty. To cut a text file into more "
            "documents, use --text-unit."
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
