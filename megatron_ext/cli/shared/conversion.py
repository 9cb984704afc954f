"""Add the flags, show the progress and print the result of `export` and `import`."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import log
from . import console
from .progress import ProgressDisplay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace OUT, if dirgeo wrote every file in it"
    )
    about = "skip the comparison with Megatron. That comparison needs memory for one layer in float32"
    parser.add_argument("--no-verify", dest="verify", action="store_false", help=about)


@contextmanager
def shared_options(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments of either conversion."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    with ProgressDisplay() as progress:

        def track(weights: Sequence[Any]) -> Iterator[Any]:
            yield from progress.track("Converting", weights)
            if args.verify:
                progress.show("verify", "Comparing with Megatron", None, milestone=1)

        yield {"verify": args.verify, "overwrite": args.overwrite, "track": track}


def report(result: Any, as_json: bool) -> None:
    for note in result.notes:
        log.warn(note)
    if as_json:
        console.print_json({**asdict(result), "edit": result.edit.to_dict()})
        return
    agreement = result.agreement
    difference = f"{agreement.difference:.1e} (limit {agreement.limit:.1e})" if agreement else "not verified"
    console.print_table(
        ["output", "family", "parameters", "edit", "largest logit difference"],
        [[result.output, result.family, f"{result.parameters:,}", result.edit, difference]],
    )
