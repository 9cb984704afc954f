"""Hold the findings of an analysis, and write them as a page, figures and JSON."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...files import FolderKind, check_output_folder, staged
from ...formats import REPORTS
from .page import Card, Picture, Section, Table, render_page
from .plots import figure_bytes

RESULTS, PAGE = "results.json", "report.html"
REPORT = FolderKind.marked_by("a report", RESULTS, is_replaced=True)
PARTS = {"attention": "Attention", "mlp": "MLP", "block": "Block"}


@dataclass(frozen=True)
class Setup:
    """The model, the text and the settings of a measurement."""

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

    kind: str
    data: Mapping[str, Any]
    summary: Table
    sections: list[Section]
    figures: Mapping[str, Picture]
    """By the names of their files, without the suffix."""
    figure_formats: Sequence[str] = ("pdf", "png")
    warnings: Sequence[str] = ()
    title: str = ""
    headlines: Sequence[str] = ()
    """What a terminal shows before the summary."""
    more_tables: Sequence[Table] = ()
    """What it shows after the summary."""
    decisions: Sequence[Card] = ()
    """What it shows last."""

    def measured_with(self, setup: Setup) -> "Findings":
        data, sections = {"setup": asdict(setup), **self.data}, [*self.sections, setup.section()]
        return replace(self, data=data, sections=sections, title=f"{self.kind.capitalize()} of {setup.model}")

    def to_dict(self) -> dict[str, Any]:
        return finite(REPORTS[self.kind].stamp(self.data))

    def write_into(self, folder: Path) -> None:
        (folder / RESULTS).write_text(json.dumps(self.to_dict(), indent=2) + "\n")
        (folder / PAGE).write_text(render_page(self.title, self.sections), encoding="utf-8", errors="replace")
        for name, picture in self.figures.items():
            for suffix in self.figure_formats:
                (folder / f"{name}.{suffix}").write_bytes(figure_bytes(picture.figure, suffix))

    def save(self, folder: Path, overwrite: bool, replaceable: FolderKind) -> None:
        """Write the report to a new folder, atomically."""
        check_output_folder(folder, overwrite, replaceable)
        with staged(folder, overwrite) as draft:
            draft.mkdir()
            self.write_into(draft)


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.{digits}f}" if abs(value) < 1e6 else f"{value:.2e}"


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot hold, by None."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
