"""The folder that a sweep, a profile or a compression comparison writes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..files import FolderKind, check_output_folder, staged
from .page import Picture, Section, Table, render_page
from .plots import figure_bytes

FORMAT_VERSION = 1
RESULTS, PAGE = "results.json", "report.html"
REPORT = FolderKind.holding_only(
    "a report", RESULTS, PAGE, "sweep-*.p[dn][fg]", "profile-*.p[dn][fg]", "compression-*.p[dn][fg]"
)
PARTS = {"attention": "Attention", "mlp": "MLP", "block": "Block"}


@dataclass(frozen=True)
class Setup:
    """What was measured, on what."""

    model: str
    edit: str
    device: str
    dtype: str
    text: str
    tokens: int
    words: int
    whole_text: bool
    context: int
    versions: dict[str, str]
    arguments: dict[str, Any]

    def section(self) -> Section:
        extent = "all" if self.whole_text else "the first"
        rows = [
            ("Model", self.model),
            ("The model's own edit", self.edit),
            ("Text", f"{self.text}: {extent} {self.tokens:,} tokens, in windows of up to {self.context:,}"),
            ("Arithmetic", f"{self.dtype} on {self.device}"),
            ("Versions", ", ".join(f"{name} {number}" for name, number in self.versions.items())),
        ]
        given = [(name, value) for name, value in self.arguments.items() if value is not None]
        arguments = Table(("Argument", "Value"), given, "The command's arguments.", folded=True)
        return Section("Setup", [Table(("Setting", "Value"), rows), arguments])


@dataclass(frozen=True)
class Findings:
    """A command's result, for a program, for a terminal and for a page."""

    data: Mapping[str, Any]
    summary: Table
    sections: list[Section]
    figures: Mapping[str, Picture]
    """By the names of their files."""


def stored_form(kind: str, setup: Setup, findings: Findings) -> dict[str, Any]:
    return {"format": f"dirgeo-{kind}", "version": FORMAT_VERSION, "setup": asdict(setup), **findings.data}


def write_report(folder: Path, overwrite: bool, kind: str, setup: Setup, findings: Findings) -> None:
    page = render_page(f"{kind.capitalize()} of {setup.model}", [*findings.sections, setup.section()])
    check_output_folder(folder, overwrite, REPORT)
    with staged(folder, overwrite) as draft:
        draft.mkdir()
        (draft / RESULTS).write_text(json.dumps(stored_form(kind, setup, findings), allow_nan=False) + "\n")
        (draft / PAGE).write_text(page, encoding="utf-8", errors="replace")
        for name, picture in findings.figures.items():
            for file_format in "pdf", "png":
                (draft / f"{kind}-{name}.{file_format}").write_bytes(
                    figure_bytes(picture.figure, file_format)
                )


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.{digits}f}" if abs(value) < 1e6 else f"{value:.2e}"


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
