"""One self-contained HTML page from sections, tables and figures. No string in it is read as HTML."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from matplotlib.figure import Figure

from .plots import figure_bytes

_LONGEST_UNBROKEN = 20
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 60rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd }
figure { margin: 1.2rem 0; overflow-x: auto } img { width: 100%; max-height: 90vh; object-fit: contain }
figcaption { color: #555; font-size: .9rem } summary { cursor: pointer; color: #555 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem }
th, td { padding: .2rem .7rem; text-align: left; vertical-align: top; border-bottom: 1px solid #eee }
th { border-bottom: 1px solid #888; vertical-align: bottom } .number { text-align: right }
td.number, td.short { white-space: nowrap }
"""


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    folded: bool = False
    """Show only the caption, until the reader opens it."""


@dataclass(frozen=True)
class Picture:
    figure: Figure
    caption: str


type Block = str | Table | Picture


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    """A string is a paragraph."""


def render_page(title: str, sections: Sequence[Section]) -> str:
    """A page with no script that refers to no other file. Write it as UTF-8."""
    body = [f"<h1>{escape(title)}</h1>"]
    for section in sections:
        body += [f"<h2>{escape(section.title)}</h2>", *map(_block, section.blocks)]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_CSS}</style>"
    )
    return "\n".join(
        ["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"]
    )


def _block(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    caption = escape(block.caption)
    if isinstance(block, Picture):
        # As an image, an SVG can run nothing and shares no ids with the next one.
        svg = base64.b64encode(figure_bytes(block.figure, "svg")).decode()
        content = f'<img alt="{caption}" src="data:image/svg+xml;base64,{svg}">'
    elif block.folded:
        return f"<details><summary>{caption}</summary><figure>{_table(block)}</figure></details>"
    else:
        content = _table(block)
    return f"<figure>{content}<figcaption>{caption}</figcaption></figure>"


def _table(table: Table) -> str:
    numeric = [all(_is_number(row[index]) for row in table.rows) for index in range(len(table.columns))]

    def element(tag: str, cell: object, number: bool) -> str:
        kind = "number" if number else "short" if len(str(cell)) <= _LONGEST_UNBROKEN else "text"
        return f'<{tag} class="{kind}">{escape(str(cell))}</{tag}>'

    def line(tag: str, cells: Sequence[object]) -> str:
        return "".join(element(tag, cell, number) for cell, number in zip(cells, numeric, strict=True))

    rows = "\n".join(f"<tr>{line('td', row)}</tr>" for row in table.rows)
    return f"<table><thead><tr>{line('th', table.columns)}</tr></thead><tbody>\n{rows}\n</tbody></table>"


def _is_number(cell: object) -> bool:
    """Whether it begins like one, as "+0.3 ± 0.1" and "12%" do. A cell with no value passes too."""
    text = str(cell).lstrip("+-−")
    return text in ("", "n/a", "inf") or text[0].isdigit()
