"""Turn a sweep into the table, figure and JSON of its report."""

import math
from collections.abc import Mapping
from dataclasses import asdict

from matplotlib.axes import Axes

from ...geometry.edit import NONE, Edit
from ..passes import Perplexity
from ..report.findings import Findings, number
from ..report.page import Picture, Section, Table
from ..report.plots import legend_above, log_axis, panels, paper_style, site_style
from .grid import SWEPT_SITES, Grid

type Points = Mapping[Edit, Perplexity]

_AXES = {"parallel_scale": "Parallel scale s∥ (s⊥ = 1)", "perp_scale": "Perpendicular scale s⊥ (s∥ = 1)"}


def sweep_findings(grid: Grid, points: Points) -> Findings:
    where = (
        f"Edits have layers={grid.layers!r}, and at value sites scope={grid.scope!r}, heads={grid.heads!r}."
    )
    unedited = number(points[Edit(NONE)].perplexity, 2)
    picture = _picture(
        grid, points, f"Perplexity per token, minus that of the unedited model, which is {unedited}. {where}"
    )
    table = _table(points, where)
    reading = (
        "A layer's update is split into two parts: parallel and perpendicular to what the token already "
        "holds. A scale of 1 leaves a part as it is, and 0 removes it. The flatter a curve is, the less "
        "the trained model depends on that part."
    )
    stored = [_named(edit) | asdict(result) for edit, result in points.items()]
    sections = [Section("Perplexity under scaling", [reading, picture]), Section("Every point", [table])]
    data = {"grid": asdict(grid), "points": stored}
    return Findings("sweep", data, table, sections, {"sweep-perplexity": picture})


def _named(edit: Edit) -> dict[str, str | float | None]:
    scaled = edit.sites[0] in SWEPT_SITES
    return {"site": edit.sites[0], **{axis: getattr(edit, axis) if scaled else None for axis in _AXES}}


def _table(points: Points, caption: str) -> Table:
    unedited = points[Edit(NONE)].loss
    rows = []
    for edit, result in points.items():
        site, *scales = _named(edit).values()
        change = "n/a" if result.loss is None or unedited is None else f"{result.loss - unedited:+.4f}"
        perplexities = number(result.perplexity, 2), number(result.word_perplexity, 2)
        values = number(result.loss, 4), change, *perplexities
        rows.append((site, *("" if scale is None else f"{scale:g}" for scale in scales), *values))
    return Table(("Site", "s∥", "s⊥", "Loss", "Loss change", "Perplexity", "Word perplexity"), rows, caption)


def _picture(grid: Grid, points: Points, caption: str) -> Picture:
    varied = [axis for axis in _AXES if any(_named(edit)[axis] not in (None, 1) for edit in points)]
    shown = varied or ["parallel_scale"]
    with paper_style():
        figure, all_axes = panels(len(shown), height=2.9, sharey=True)
        for axes, axis in zip(all_axes, shown, strict=True):
            _draw(axes, axis, grid, points)
        all_axes[0].set_ylabel("Change in perplexity")
        all_axes[0].autoscale()
        legend_above(figure, all_axes[0], columns=3)
    return Picture(figure, caption)


def _draw(axes: Axes, axis: str, grid: Grid, points: Points) -> None:
    unedited = points[Edit(NONE)].perplexity or math.nan
    changes = {edit: (result.perplexity or math.nan) - unedited for edit, result in points.items()}
    for site in grid.sites:
        curve = {
            getattr(edit, axis): change
            for edit, change in changes.items()
            if edit.sites == (site,) and _named(edit)[axis] not in (None, 1)
        }
        if curve:
            axes.plot(*zip(*sorted((curve | {1.0: 0.0}).items()), strict=True), **site_style(site))
    for edit, change in changes.items():
        if _named(edit)[axis] is None:
            style = site_style(edit.sites[0])
            style.update(marker=None, linestyle=":" if edit.is_none else "--")
            axes.axhline(change, linewidth=0.9, zorder=1, **style)
    axes.set_xlabel(_AXES[axis])
    log_axis(axes, signed=True)
