"""Draw the figures of a comparison. Call these functions inside `paper_style`."""

from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from ...telemetry_tags import MEASURES, tag_prefix
from ..curves import Curve
from ..report.plots import GREY, counting_axis, legend_above, panels, series_style, site_style
from .paired import Arm, Comparison

_MOST_MARKERS, _MOST_POINTS = 20, 500


def loss_figure(comparison: Comparison) -> Figure:
    figure, (curves, differences) = panels(2, height=2.8)
    steps = _thinned(comparison.steps)
    differences.axhline(0, color=GREY, linewidth=0.8)
    for arm, style in zip(comparison.arms, arm_styles(comparison, len(steps)), strict=True):
        curves.plot(steps, [comparison.loss(arm, step).mean for step in steps], **style)
        pairs = [pair for step in steps if (pair := comparison.loss_difference(arm, step))]
        if not pairs:
            continue
        differences.plot(steps, [pair.mean for pair in pairs], **style)
        if len(pairs[0].by_seed) > 1:
            low, high = ([pair.mean + side * (pair.margin or 0) for pair in pairs] for side in (-1, 1))
            differences.fill_between(steps, low, high, color=style["color"], alpha=0.12, linewidth=0)
            seeds = [list(pair.by_seed.values()) for pair in pairs]
            differences.plot(steps, seeds, ".", color=style["color"], markersize=2, alpha=0.6)
    for axes, label in (
        (curves, comparison.loss_name.capitalize()),
        (differences, "Difference from the baseline"),
    ):
        axes.set(ylabel=label)
        counting_axis(axes, "Step")
    _legend(figure, curves)
    return figure


def geometry_figure(comparison: Comparison) -> Figure | None:
    measured = [geometry_over_training(arm) for arm in comparison.arms]
    if not any(measured):
        return None
    figure, grid = panels(2, rows=2, height=2.0, sharex=True)
    for axes, (measure, title) in zip(grid, MEASURES.items(), strict=True):
        curves = [geometry.get(measure, {}) for geometry in measured]
        for curve, style in zip(curves, arm_styles(comparison, max(map(len, curves))), strict=True):
            axes.plot(list(curve), list(curve.values()), **style)
        # Flat curves have no margin of their own, and would lie on the frame.
        axes.set(title=title, ylim=(0, 1.05 * axes.get_ylim()[1]))
    for axes in grid[2:]:
        counting_axis(axes, "Step")
    _legend(figure, grid[0])
    return figure


def geometry_over_training(arm: Arm) -> dict[str, Curve]:
    """Each measure's mean over layers and seeds, at the steps that all of them logged."""
    result = {}
    for measure in MEASURES:
        prefix = tag_prefix(measure)
        curves = [c for run in arm.runs.values() for tag, c in run.curves.items() if tag.startswith(prefix)]
        if curves:
            steps = sorted(set.intersection(*map(set, curves)))
            result[measure] = {step: fmean(curve[step] for curve in curves) for step in steps}
    return result


def _thinned(steps: list[int]) -> list[int]:
    """Evenly spaced, and ending on the last."""
    return steps[:: -(len(steps) // _MOST_POINTS + 1)][::-1]


def arm_styles(comparison: Comparison, points: int) -> list[dict[str, Any]]:
    """A site keeps its usual colour, unless two arms would then share one."""
    firsts = [arm.edit.sites[0] for arm in comparison.arms]
    distinct = len(set(firsts)) == len(firsts)
    return [
        (site_style(firsts[index]) if distinct else series_style(index))
        | {"label": arm.label, "markevery": points // _MOST_MARKERS + 1}
        for index, arm in enumerate(comparison.arms)
    ]


def _legend(figure: Figure, axes: Any) -> None:
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    legend_above(figure, axes, columns=4 if longest < 24 else 1)
