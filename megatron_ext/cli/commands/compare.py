"""Compare training runs that differ in their edit: the A/B report.

Runs are grouped by edit and paired by seed. The baseline is `none`, or else the first run's edit.
"""

import argparse
from pathlib import Path

from ...files import check_output_folder
from ..shared import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="run folders, or a folder of them")
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="also write the page, the plot and JSON here"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report in DIR")


def run(args: argparse.Namespace) -> None:
    from ...analysis.comparison.findings import COMPARISON, PAGE, compare_runs
    from ...analysis.comparison.runs import read_runs

    if args.output:
        check_output_folder(args.output, args.overwrite, COMPARISON)
    findings = compare_runs(read_runs(args.runs))
    console.print_findings(findings, args.json)
    if args.output:
        findings.save(args.output, args.overwrite, COMPARISON)
        console.note(f"Wrote {args.output / PAGE}")
