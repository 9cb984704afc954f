"""A sweep's table, figure and stored form."""

from collections.abc import Mapping
from dataclasses import asdict

from matplotlib.axes import Axes

from ...geometry.edit import DROP_DIAGONAL, NONE, Edit
from ..output import Findings, number
from ..passes import Perplexity
from ..report import Picture, Section, Table, legend_above, log_axis, panels, paper_style, site_style
from .grid import Grid

type Points = Mapping[Edit, Perplexity]

_AXES = {"parallel_scale": "Parallel scale s∥ (s⊥ = 1)", "perp_scale": "Perpendicular scale s⊥ (s∥ = 1)"}


def sweep_findings(grid: Grid, points: Points) -> Findings:
    where = f"Layers {grid.layers}; value sites in the {grid.scope} scope, on heads {grid.heads}."
    picture = _picture(grid, points, f"Perplexity a token as one part of an update is scaled. {where}")
    table = _table(points, where)
    reading = (
        "An update is split into the part along its reference and the rest. A scale of 1 leaves a part as "
        "it is, and 0 removes it. The flatter a curve is, the less the trained model depends on that part."
    )
    stored = [_named(edit) | asdict(result) for edit, result in points.items()]
    sections = [Section("Perplexity under scaling", [reading, picture]), Section("Every point", [table])]
    return Findings({"grid": asdict(grid), "points": stored}, table, sections, {"perplexity": picture})


def _named(edit: Edit) -> dict[str, str | float | None]:
    scaled = edit.sites[0] not in (NONE, DROP_DIAGONAL)
    return {"site": edit.sites[0], **{axis: getattr(edit, axis) if scaled else None for axis in _AXES}}


def _table(points: Points, caption: str) -> Table:
    unedited = points[Edit(NONE)].loss
    rows = []
    for edit, result in points.items():
        site, *scales = _named(edit).values()
        change = "n/a" if result.loss is None or unedited is None else f"{result.loss - unedited:+.4f}"
        values = (
            number(result.loss, 4),
            change,
            number(result.perplexity, 2),
            number(result.word_perplexity, 2),
        )
        rows.append((site, *("" if scale is None else f"{scale:g}" for scale in scales), *values))
    return Table(("Site", "s∥", "s⊥", "Loss", "Change", "Perplexity", "Word perplexity"), rows, caption)


def _picture(grid: Grid, points: Points, caption: str) -> Picture:
    varied = [axis for axis in _AXES if any(_named(edit)[axis] not in (None, 1) for edit in points)]
    shown = varied or ["parallel_scale"]
    with paper_style():
        figure, all_axes = panels(len(shown), height=2.9, sharey=True)
        for axes, axis in zip(all_axes, shown, strict=True):
            _draw(axes, axis, grid, points)
        all_axes[0].set_ylabel("Perplexity")
        legend_above(figure, all_axes[0], columns=3)
    return Picture(figure, caption)


def _draw(axes: Axes, axis: str, grid: Grid, points: Points) -> None:
    for site in grid.sites:
        curve = {
            getattr(edit, axis): result.perplexity
            for edit, result in points.items()
            if edit.sites == (site,) and _named(edit)[axis] not in (None, 1)
        }
        if curve:
            scales, values = zip(*sorted((curve | {1.0: points[Edit(NONE)].perplexity}).items()), strict=True)
            axes.plot(scales, values, **site_style(site))
    for edit, result in points.items():
        if _named(edit)[axis] is None and result.perplexity is not None:
            style = site_style(edit.sites[0]) | {"marker": None, "linestyle": ":" if edit.is_none else "--"}
            axes.axhline(result.perplexity, linewidth=0.9, zorder=1, **style)
    axes.set_xlabel(_AXES[axis])
    log_axis(axes)
