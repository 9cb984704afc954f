"""Compare training runs that differ in their edit: the A/B report.

Runs are grouped by edit, model and data, and paired by seed. The baseline is the one that `dirgeo ab`
planned, or `none`, or else the first run's edit.
"""

import argparse
from pathlib import Path

from ...files import check_output_folder
from ..shared import console
from ..shared.verdict_flags import add_verdict_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="run folders, or a folder of them")
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="also write the page, the plot and JSON here"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report in DIR")
    add_verdict_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ...analysis.report.findings import PAGE
    from ...experiments.comparison.cost import Overheads
    from ...experiments.comparison.findings import COMPARISON, findings_of
    from ...experiments.comparison.study import Study
    from ...experiments.ladder.trend import Target
    from ...experiments.reading import read_runs

    if args.output:
        check_output_folder(args.output, args.overwrite, COMPARISON)
    overheads, target = Overheads.parse(args.overhead), Target.parse(args.target) if args.target else None
    findings = findings_of(Study(read_runs(args.runs), overheads, args.ignore_setting), target=target)
    console.print_findings(findings, args.json)
    if args.output:
        findings.save(args.output, args.overwrite, COMPARISON)
        console.note(f"Wrote {args.output / PAGE}")
