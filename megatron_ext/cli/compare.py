"""Compare training runs that differ in their edit: the A/B report.

Runs are grouped by edit and paired by seed. The baseline is `none`, or else the first run's edit.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import check_output_folder, staged
from . import console

if TYPE_CHECKING:
    from ..analysis.comparison.paired import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="run folders, or a folder of them")
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="also write the page, the plot and JSON here"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report in DIR")


def run(args: argparse.Namespace) -> None:
    from ..analysis.comparison.paired import Comparison
    from ..analysis.comparison.report import COMPARISON, PAGE, to_dict, write_report
    from ..analysis.comparison.runs import read_runs

    if args.output:
        check_output_folder(args.output, args.overwrite, COMPARISON)
    comparison = Comparison(read_runs(args.runs))
    if args.json:
        console.print_json(to_dict(comparison))
    else:
        print_comparison(comparison)
    if args.output:
        with staged(args.output, args.overwrite) as draft:
            draft.mkdir()
            write_report(comparison, draft)
        console.note(f"Wrote {args.output / PAGE}")


def print_comparison(comparison: "Comparison") -> None:
    from ..analysis.comparison.caveats import caveats
    from ..analysis.comparison.report import summary_table

    table = summary_table(comparison)
    console.print_table(table.columns, table.rows)
    print(table.caption)
    for warning in caveats(comparison):
        print(f"Warning: {warning}")
