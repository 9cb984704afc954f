"""Render sections, tables and figures as one HTML page. Every string is escaped."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from .plots import figure_bytes

_LONGEST_UNBROKEN = 32


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    folded: bool = False
    """Show only the caption, until the reader opens it."""

    def numeric_columns(self) -> list[bool]:
        return [all(_is_number(row[index]) for row in self.rows) for index in range(len(self.columns))]


@dataclass(frozen=True)
class Picture:
    figure: Figure
    caption: str

    def data_url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(figure_bytes(self.figure, 'svg')).decode()}"


class Fact(NamedTuple):
    label: str
    value: str
    note: str
    """Its interval, or where it comes from."""


@dataclass(frozen=True)
class Card:
    """A decision, with its reason, its main figures and the next step."""

    heading: str
    reason: str
    facts: Sequence[Fact]
    next_step: str
    tone: str = "open"
    """One of "good", "bad" and "open"."""
    colour: str = ""
    """The colour that the card's subject has in the figures."""

    def as_text(self) -> str:
        facts = [f"  {fact.label}: {fact.value} ({fact.note})" for fact in self.facts]
        return "\n".join(
            [f"Decision: {self.heading}.", f"  {self.reason}", *facts, f"  Next: {self.next_step}"]
        )


type Block = str | Table | Picture | Card


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    """A string is a paragraph."""


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Return a page that has no script and refers to no other file. Write it as UTF-8."""
    loader = PackageLoader(__package__, "")
    jinja = Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    return jinja.get_template("page.html").render(title=title, sections=sections, cell_class=_cell_class)


def _cell_class(cell: object, is_number: bool) -> str:
    return "number" if is_number else "short" if len(str(cell)) <= _LONGEST_UNBROKEN else "text"


def _is_number(cell: object) -> bool:
    """Whether the cell begins like a number, as "+0.3 ± 0.1" and "12%" do. A missing value also passes."""
    text = str(cell).lstrip("+-−")
    return text in ("", "n/a", "inf") or text[0].isdigit()
