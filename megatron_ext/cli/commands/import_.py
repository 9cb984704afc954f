"""Import a Hugging Face model as a Megatron checkpoint, and print the flags that train it.

The checkpoint loads under any parallel layout, with or without Transformer Engine. An edited model keeps its
edit. The result is compared with the original before the output folder is created.
"""

import argparse
import shlex

from ..shared import conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="HF_MODEL", help="a folder or a name on the Hub")
    conversion.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ...convert import import_model

    with conversion.shared_options(args) as options:
        result = import_model(args.model, args.out, **options)
    conversion.report(result, args.json)
    if not args.json:
        site = "a --dirgeo-site, " if result.edit.is_none else ""
        print(
            f"To train it, run pretrain_gpt_dirgeo.py with {site}your data and schedule, and these flags:\n"
        )
        print(shlex.join(result.flags))
