"""Add and read the flags that `ab` and `compare` share, and print their report."""

import argparse
from typing import TYPE_CHECKING

from . import console

if TYPE_CHECKING:
    from ...analysis.report.findings import Findings
    from ...experiments.folder import Reporting


def add_verdict_flags(parser: argparse.ArgumentParser) -> None:
    about = (
        "an arm's known extra step time, used instead of the measured one. Pass 1.2%% for every arm, "
        "ARM=1.2%% for one arm, or the JSON file of `dirgeo qualify`. May be repeated"
    )
    parser.add_argument("--overhead", action="append", default=[], metavar="SHARE", help=about)
    about = "a setting whose differences do not matter to the loss; may be repeated"
    parser.add_argument(
        "--ignore-setting", action="append", default=[], type=_name, metavar="NAME", help=about
    )
    about = (
        "the run to forecast from a ladder of sizes. Pass PARAMETERS:TOKENS such as 7B:140B, a number of "
        "FLOPs, or a multiple of the largest size's compute (default: 10x)"
    )
    parser.add_argument("--target", metavar="SIZE", help=about)


def reporting_of(args: argparse.Namespace) -> "Reporting":
    from ...experiments.folder import Reporting
    from ...experiments.ladder.reach import Target
    from ...experiments.overheads import Overheads

    target = Target.parse(args.target) if args.target else None
    return Reporting(Overheads.parse(args.overhead), args.ignore_setting, target)


def print_report(findings: "Findings", as_json: bool) -> None:
    """Print the report. The decisions come last, so that they stay on the screen."""
    console.print_findings(findings, as_json)
    for card in () if as_json else findings.decisions:
        print(f"\n{card.as_text()}")


def _name(text: str) -> str:
    return text.lstrip("-").replace("-", "_")
