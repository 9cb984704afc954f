"""Update the code in an edited model's folder to this release, in place.

An older export then has the features of newer ones, such as serving with vLLM. The weights, the tokenizer and
the edit are not touched.
"""

import argparse
from pathlib import Path

from ... import __version__
from ..shared import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="the folder of an edited model")


def run(args: argparse.Namespace) -> None:
    from ...hf import refresh_code

    edit = refresh_code(args.model)
    if args.json:
        console.print_json({"model": args.model, "edit": edit.to_dict(), "code": __version__})
    else:
        console.print_table(["model", "edit", "code"], [[args.model, edit, f"dirgeo {__version__}"]])
