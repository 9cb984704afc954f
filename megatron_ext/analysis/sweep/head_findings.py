"""Turn a map by head into the tables, figure and JSON of its report."""

import math
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.ticker import MaxNLocator

from ..passes import Perplexity
from ..report.findings import Findings, number
from ..report.page import Picture, Section, Table
from ..report.plots import GREY, log_axis, panels, paper_style, site_style
from .heads import Head, HeadMap

_WORST_SHOWN = 10


def head_findings(found: HeadMap, together: Mapping[int, Perplexity], held_out: str | None) -> Findings:
    """Build the report of a map by head.

    The keys of `together` are the numbers of heads left out. `held_out` is the name of the text that
    `together` was measured on, or None if the map used the same text.
    """
    ranked, unedited = found.worst_first(), together[len(found.alone)]
    text = (
        f"Measured on {held_out}."
        if held_out
        else "The heads were ranked on this same text, so the result is optimistic. Pass --held-out to "
        "measure on other text."
    )
    worst = _heads_table(found, ranked[:_WORST_SHOWN], f"The worst heads, each edited alone: {found.edit}.")
    every = _heads_table(found, sorted(ranked), "Every head, edited alone.", folded=True)
    rows = [
        (count, len(ranked) - count, number(x.loss, 4), _change(x, unedited), number(x.perplexity, 2))
        for count, x in together.items()
    ]
    columns = "Worst heads left out", "Heads edited", "Loss", "Loss change", "Perplexity"
    rest = Table(columns, rows, f"All other heads edited together. {text}")
    picture = _picture(found, together, f"Left: each head edited alone. Right: many at once. {text}")
    reading = (
        "Each cell is the change in loss when only that head of that layer is edited. These changes do not "
        "add up to the effect of editing many heads, so that is measured too. The heads that raise the "
        "loss most are then left unedited, a few more each time."
    )
    data = {
        "edit": found.edit.to_dict(),
        "unedited": asdict(found.unedited),
        "heads": [
            {"layer": layer, "head": head, "loss_change": found.change((layer, head)), **asdict(result)}
            for (layer, head), result in found.alone.items()
        ],
        "together": [{"left_out": count, **asdict(result)} for count, result in together.items()],
        "held_out": held_out,
    }
    sections = [Section("Loss by head", [reading, picture, worst, rest, every])]
    return Findings("sweep", data, worst, sections, {"sweep-heads": picture}, more_tables=[rest])


def _heads_table(found: HeadMap, heads: list[Head], caption: str, folded: bool = False) -> Table:
    rows = [
        (*head, _change(found.alone[head], found.unedited), number(found.alone[head].perplexity, 2))
        for head in heads
    ]
    return Table(("Layer", "Head", "Loss change", "Perplexity"), rows, caption, folded)


def _change(result: Perplexity, unedited: Perplexity) -> str:
    return "n/a" if result.loss is None or unedited.loss is None else f"{result.loss - unedited.loss:+z.4f}"


def _picture(found: HeadMap, together: Mapping[int, Perplexity], caption: str) -> Picture:
    with paper_style():
        figure, (by_head, by_count) = panels(2, height=3.2, width_ratios=(3, 2))
        _draw_map(by_head, found)
        perplexities = [x.perplexity or math.nan for x in together.values()]
        by_count.plot(list(together), perplexities, **site_style(found.edit.sites[0]))
        by_count.axhline(perplexities[-1], color=GREY, linestyle=":", linewidth=0.9, label="Unedited")
        by_count.set(title="All other heads edited", xlabel="Worst heads left out", ylabel="Perplexity")
        by_count.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        log_axis(by_count)
        by_count.legend()
    return Picture(figure, caption)


def _draw_map(axes: Axes, found: HeadMap) -> None:
    layers, heads = (max(index) + 1 for index in zip(*found.alone, strict=True))
    changes = np.full((heads, layers), np.nan)
    for layer, head in found.alone:
        changes[head, layer] = found.change((layer, head))
    # A few heads outweigh the others a hundredfold, so the colours are logarithmic over two decades.
    largest = float(np.abs(changes[np.isfinite(changes)]).max(initial=1e-6))
    linear = 10.0 ** math.floor(math.log10(largest) - 1.5)
    norm = SymLogNorm(linear, vmin=-largest, vmax=largest)
    shown = np.clip(changes, -largest, largest)
    image = axes.imshow(shown, aspect="auto", interpolation="none", cmap="RdBu_r", norm=norm, origin="lower")
    axes.figure.colorbar(image, ax=axes, format=lambda x, _: f"{x:+g}".replace("-", "−") if x else "0")
    axes.set(title="Change in loss, one head edited", xlabel="Layer", ylabel="Head", facecolor="#D9D9D9")
    axes.grid(False)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator("auto", integer=True))
