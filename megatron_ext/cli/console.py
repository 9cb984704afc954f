"""What commands print: results on standard output, progress on standard error.

Nothing is read as markup, so that a path such as `runs/[old]` stays as the user wrote it.
"""

import json
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(Text(name), overflow="fold") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = _console()
    if not console.is_terminal:
        console.width = 1000  # a log file has no edge to fold a path at
    console.print(table)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, default=str))


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=_console(stderr=True),
    )
