"""Apply the same style to every figure. No string is parsed as matplotlib's mathtext."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogFormatter, MaxNLocator

from ...geometry.edit import DROP_DIAGONAL, NONE, RESIDUAL_ATTN, RESIDUAL_MLP, VALUE_EXCLUDE_SELF, VALUE_FULL

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers do the same in black and white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vP"
GREY = "#595959"
TEXT_WIDTH = 7.0
"""Inches across both columns of a paper."""

_SITES = {
    VALUE_FULL: "Value, full",
    VALUE_EXCLUDE_SELF: "Value, exclude self",
    RESIDUAL_ATTN: "Residual, attention",
    RESIDUAL_MLP: "Residual, MLP",
    DROP_DIAGONAL: "Diagonal dropped",
}

_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "legend.frameon": False,
    "text.parse_math": False,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "dirgeo",  # the same figure gives the same bytes
}


@contextmanager
def paper_style() -> Iterator[None]:
    """Make figures inside this block. It ignores the user's matplotlibrc, and leaves it as it was."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


def panels(columns: int, rows: int = 1, height: float = 2.4, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """A figure as wide as a paper's text, and its axes row by row. `height` is per row, in inches."""
    figure = Figure(figsize=(TEXT_WIDTH, height * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)


def log_axis(axes: Axes, signed: bool = False) -> None:
    """Make the y axis logarithmic. If `signed`, it is linear from −1 to 1, and logarithmic on both sides.

    matplotlib's own labels for such an axis use mathtext, which this style would print as raw text.
    """
    if signed:
        axes.set_yscale("symlog", linthresh=1, linscale=0.6)
    else:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    axes.yaxis.set_major_formatter(_power_of_ten)


def _power_of_ten(value: float, position: float) -> str:
    mantissa, _, exponent = f"{value:.3e}".partition("e")
    if mantissa != "1.000" or abs(int(exponent)) < 3:
        return f"{value:g}".replace("-", "−")
    return f"10{str(int(exponent)).translate(str.maketrans('-0123456789', '⁻⁰¹²³⁴⁵⁶⁷⁸⁹'))}"


def counting_axis(axes: Axes, label: str) -> None:
    """An x axis of whole numbers."""
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def legend_above(figure: Figure, *all_axes: Axes, columns: int) -> None:
    """Draw one legend for the lines of these axes. It goes above them, so that it covers nothing."""
    handles = [handle for axes in all_axes for handle in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=columns)


def drawable(text: str) -> str:
    """`text` with an escape for each character that a figure would show as an empty box, or not at all."""
    glyphs = get_font(findfont("DejaVu Sans")).get_charmap()
    return "".join(c if ord(c) in glyphs and c.isprintable() else ascii(c)[1:-1] for c in text)


def series_style(index: int) -> dict[str, Any]:
    """Keywords of `plot` for the line with this number, where lines are not sites."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def site_style(site: str) -> dict[str, Any]:
    """Keywords of `plot` that give a site the same colour, marker and label in every figure."""
    if site == NONE:
        return {"color": GREY, "marker": "x", "label": "Unedited"}
    return series_style(list(_SITES).index(site)) | {"label": _SITES[site]}


def figure_bytes(figure: Figure, file_format: str) -> bytes:
    """The figure as a "png", "pdf" or "svg" file."""
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
    with paper_style(), io.BytesIO() as file:  # ticks are made only now
        figure.savefig(file, format=file_format, metadata=undated)
        return file.getvalue()
