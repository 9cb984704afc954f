"""Print results on standard output, and notes on standard error.

Nothing is read as markup, so that a path such as `runs/[old]` stays as the user wrote it.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from ...analysis.report.findings import Findings


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(Text(name), overflow="fold") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = plain_console()
    if not console.is_terminal:
        console.width = 1000  # do not wrap long paths in a log file
    console.print(table)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, default=str))


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_findings(findings: "Findings", as_json: bool) -> None:
    if as_json:
        print_json(findings.to_dict())
        return
    for line in findings.headlines:
        print(line)
    for table in (findings.summary, *findings.more_tables):
        print_table(table.columns, table.rows)
        print(table.caption)
    for warning in findings.warnings:
        print(f"Warning: {warning}")
