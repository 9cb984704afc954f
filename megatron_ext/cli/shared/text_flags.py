"""Add the flags that select a text and say how to read it."""

import argparse

from ...data.sources import FORMATS, TEXT_UNITS, HubDataset, ReadOptions, Source
from ...errors import DirgeoError


def add_text_flags(group: argparse._ArgumentGroup, defaults: ReadOptions, required: bool) -> None:
    """Add every text flag except --json-keys, because only `preprocess` accepts several keys."""
    source = group.add_mutually_exclusive_group(required=required)
    about = "files, quoted patterns or save_to_disk folders, read in this order"
    source.add_argument("--input", nargs="+", action="extend", metavar="FILE", help=about)
    source.add_argument("--dataset", metavar="NAME", help="a dataset on the Hugging Face Hub, to stream")
    add = group.add_argument
    add("--dataset-config", metavar="NAME", help="the configuration of --dataset")
    add("--dataset-split", metavar="NAME", help="the dataset's split (default: train)")
    add("--format", choices=FORMATS, help="default: from each file's name")
    about = (
        "what counts as one document in a text file. Blank lines separate paragraphs (default: %(default)s)"
    )
    add("--text-unit", choices=TEXT_UNITS, default=defaults.text_unit, help=about)
    add(
        "--encoding",
        default=defaults.encoding,
        help="the text files' encoding, if they have no byte-order mark (default: %(default)s)",
    )
    about = "a longer document is a bad record (default: %(default)s)"
    add("--max-document-chars", type=int, default=defaults.max_document_chars, metavar="N", help=about)
    add("--skip-bad", action="store_true", help="skip bad records, and report how many there were")


def text_sources(args: argparse.Namespace) -> list[Source]:
    """Return the files or the dataset to read. The list is empty if the user passed no text."""
    if args.dataset_config and not args.dataset:
        raise DirgeoError("--dataset-config needs --dataset. Add --dataset, or drop --dataset-config.")
    if args.dataset_split and not (args.dataset or args.input):
        raise DirgeoError(
            "--dataset-split needs --dataset or --input. Add one of them, or drop --dataset-split."
        )
    return [HubDataset(args.dataset, args.dataset_config)] if args.dataset else args.input or []


def read_options(args: argparse.Namespace, key: str, split: str | None) -> ReadOptions:
    return ReadOptions(
        key, args.format, args.text_unit, args.encoding, split, args.max_document_chars, args.skip_bad
    )
