"""Add the flags of `sweep`, `profile` and `compression`: the text, its windows and the output."""

import argparse
from pathlib import Path

from ...data.sources import ReadOptions
from ...edit_flags import accept_negative_values
from .model_flags import add_device_flags
from .text_flags import add_text_flags


def add_analysis_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    accept_negative_values(parser)
    group = parser.add_argument_group("text", "By default, WikiText-2's test articles from the Hub.")
    # A document can be as long as a book here, since only its first --max-tokens are tokenized.
    add_text_flags(group, ReadOptions(text_unit="file", max_document_chars=10**9), required=False)
    add = group.add_argument
    add("--json-keys", metavar="KEY", default=ReadOptions.key, help="the text's key or column (default text)")
    add(
        "--max-tokens",
        metavar="N",
        type=positive,
        default=max_tokens,
        help=f"tokens to read (default {max_tokens})",
    )
    add("--context", metavar="N", type=positive, help="tokens per window (default 2048 or the model's limit)")

    add = parser.add_argument
    add("--batch-size", metavar="N", type=positive, default=4, help="windows per pass (default %(default)s)")
    add_device_flags(parser)
    add("--output", metavar="DIR", type=Path, help="for the JSON, page and figures (default COMMAND-MODEL)")
    add("--overwrite", action="store_true", help="replace an earlier report")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
