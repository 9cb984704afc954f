"""Compare training runs that differ in their edit: the A/B report.

Runs are grouped by edit, model and data, and paired by seed. The baseline is the one that `dirgeo ab`
planned, or `none`, or else the first run's edit. The options that were passed to `dirgeo ab` apply here too.
"""

import argparse
from pathlib import Path

from ...files import check_output_folder
from ..shared import console
from ..shared.verdict_flags import add_verdict_flags, print_report, reporting_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="run folders, or a folder of them")
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="also write the page, the plot and JSON here"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report in DIR")
    add_verdict_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ...analysis.report.findings import PAGE
    from ...experiments.conduct import report_on
    from ...experiments.report.findings import COMPARISON

    if args.output:
        check_output_folder(args.output, args.overwrite, COMPARISON)
    findings = report_on(args.runs, reporting_of(args).completed_by(args.runs))
    if args.output:
        findings.save(args.output, args.overwrite, COMPARISON)
        console.note(f"Wrote {args.output / PAGE}")
    print_report(findings, args.json)
