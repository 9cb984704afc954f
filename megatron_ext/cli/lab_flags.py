"""The flags shared by `sweep`, `profile` and `compression`: the text, its windows and the output."""

import argparse
from pathlib import Path

from ..data.sources import FORMATS, TEXT_UNITS, HubDataset, ReadOptions, Source
from ..edit_flags import accept_negative_values
from ..geometry.errors import DirgeoError
from .model_flags import add_device_flags


def add_lab_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    accept_negative_values(parser)
    group = parser.add_argument_group("text", "By default, WikiText-2's test articles from the Hub.")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--input", nargs="+", metavar="FILE", help="text, JSON Lines, Parquet or saved datasets"
    )
    source.add_argument("--dataset", metavar="NAME", help="a dataset on the Hub, to stream")
    add = group.add_argument
    add("--dataset-config", metavar="NAME", help="its configuration")
    add("--dataset-split", metavar="NAME", help="its split (default train)")
    add("--json-keys", metavar="KEY", default=ReadOptions.key, help="the text's key or column (default text)")
    add("--format", choices=FORMATS, help="default: from each file's name")
    add("--text-unit", choices=TEXT_UNITS, default="file", help="one document of a text file (default file)")
    add("--encoding", default=ReadOptions.encoding, help="of files with no byte-order mark (default utf-8)")
    add("--max-document-chars", metavar="N", type=positive, default=10**9, help=argparse.SUPPRESS)
    add("--skip-bad", action="store_true", help="pass over records that cannot be read")
    add(
        "--max-tokens",
        metavar="N",
        type=positive,
        default=max_tokens,
        help="read this many (default %(default)s)",
    )
    add("--context", metavar="N", type=positive, help="tokens a window (default 2048, or the model's limit)")

    add = parser.add_argument
    add("--batch-size", metavar="N", type=positive, default=4, help="windows a pass (default %(default)s)")
    add_device_flags(parser)
    add(
        "--output",
        metavar="DIR",
        type=Path,
        help="for the JSON, the page and the figures (default COMMAND-MODEL)",
    )
    add("--overwrite", action="store_true", help="replace an earlier report")


def text_sources(args: argparse.Namespace) -> list[Source]:
    """Empty if the user named no text."""
    if args.dataset_config and not args.dataset:
        raise DirgeoError("--dataset-config needs --dataset. Add it, or drop the configuration.")
    if args.dataset_split and not (args.dataset or args.input):
        raise DirgeoError("--dataset-split needs --dataset or --input. Add one, or drop the split.")
    return [HubDataset(args.dataset, args.dataset_config)] if args.dataset else args.input or []


def read_options(args: argparse.Namespace, split: str | None) -> ReadOptions:
    return ReadOptions(
        args.json_keys,
        args.format,
        args.text_unit,
        args.encoding,
        split,
        args.max_document_chars,
        args.skip_bad,
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
