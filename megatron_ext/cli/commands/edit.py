"""Save a copy of a Hugging Face model, with an edit added.

The copy loads with AutoModelForCausalLM.from_pretrained(OUT, trust_remote_code=True), and needs only torch
and transformers. Its weight files are the same as the original's.
"""

import argparse
from functools import partial
from pathlib import Path

from ...errors import DirgeoError
from ...files import refuse_existing
from ...geometry.edit import Edit
from ..shared import console
from ..shared.model_flags import add_frozen_edit_flags, given_frozen_edit_flags
from ..shared.progress import ProgressDisplay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a name on the Hub")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace OUT, if dirgeo wrote every file in it"
    )
    add_frozen_edit_flags(parser)


def run(args: argparse.Namespace) -> None:
    if not args.site:
        raise DirgeoError(
            "Choose the edit with --site. On a trained model, value-exclude-self does the least harm."
        )
    edit = Edit(**given_frozen_edit_flags(args))
    refuse_existing(args.out, args.overwrite)

    from ...hf import save_edited

    with ProgressDisplay() as progress:
        save_edited(args.model, args.out, edit, args.overwrite, partial(progress.track, "Copying"))
    if args.json:
        console.print_json({"model": args.model, "output": args.out, "edit": edit.to_dict()})
    else:
        console.print_table(["model", "output", "edit"], [[args.model, args.out, edit]])
