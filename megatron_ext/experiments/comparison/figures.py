"""Draw the figures of a comparison. Call these functions inside `paper_style`."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ...analysis.report.plots import (
    GREY,
    counting_axis,
    drawable,
    legend_above,
    panels,
    series_style,
    site_style,
)
from ...run_record import MEASURES, Curve, tag_prefix
from .study import ArmResult

_MOST_MARKERS, _MOST_POINTS = 20, 500


def loss_figure(results: Sequence[ArmResult]) -> Figure:
    figure, (curves, differences) = panels(2, height=2.8, sharex=True)
    differences.axhline(0, color=GREY, linewidth=0.8)
    for result, style in zip(results, arm_styles(results), strict=True):
        tokens = _thinned(list(result.steps.values()))
        style["markevery"] = len(tokens) // _MOST_MARKERS + 1
        curves.plot(tokens, [loss.mean if (loss := result.loss(x)) else math.nan for x in tokens], **style)
        gaps = {x: gap for x in tokens if result.against and (gap := result.against.loss_difference(x))}
        if not gaps:
            continue
        differences.plot(list(gaps), [gap.mean for gap in gaps.values()], **style)
        if len(result.contrast.pairs) > 1:
            low, high = ([x.mean + side * (x.margin or 0) for x in gaps.values()] for side in (-1, 1))
            differences.fill_between(list(gaps), low, high, color=style["color"], alpha=0.12, linewidth=0)
            seeds = [list(gap.by_seed.values()) for gap in gaps.values()]
            differences.plot(list(gaps), seeds, ".", color=style["color"], markersize=2, alpha=0.6)
    name = results[0].contrast.loss_name.capitalize()
    for axes, label in ((curves, name), (differences, "Loss minus the baseline's")):
        axes.set(xlabel="Training tokens", ylabel=label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    arm_legend(figure, curves)
    return figure


def rates_figure(results: Sequence[ArmResult]) -> Figure:
    figure, (axes,) = panels(1)
    for result, style in zip(results, arm_styles(results), strict=True):
        choice = result.contrast.choices[result.arm]
        losses = {rate: choice.mean_loss(rate) or math.nan for rate in result.arm.by_rate}
        axes.plot(list(losses), list(losses.values()), **style)
    rates = sorted({rate for result in results for rate in result.arm.by_rate if rate})
    axes.set(xscale="log", xlabel="Peak learning rate", ylabel=results[0].contrast.loss_name.capitalize())
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    arm_legend(figure, axes)
    return figure


def geometry_figure(results: Sequence[ArmResult]) -> Figure | None:
    measured = [geometry_over_training(result) for result in results]
    if not any(measured):
        return None
    figure, grid = panels(2, rows=2, height=2.0, sharex=True)
    for axes, (measure, title) in zip(grid, MEASURES.items(), strict=True):
        for geometry, style in zip(measured, arm_styles(results), strict=True):
            curve = geometry.get(measure, {})
            axes.plot(list(curve), list(curve.values()), markevery=len(curve) // _MOST_MARKERS + 1, **style)
        # Flat curves have no margin of their own, and would lie on the frame.
        axes.set(title=title, ylim=(0, 1.05 * axes.get_ylim()[1]))
    for axes in grid[2:]:
        counting_axis(axes, "Step")
    arm_legend(figure, grid[0])
    return figure


def geometry_over_training(result: ArmResult) -> dict[str, Curve]:
    """Each measure's mean over layers and seeds, at the steps that all of them logged."""
    means = {}
    for measure in MEASURES:
        prefix = tag_prefix(measure)
        curves = [
            c for run in result.runs.values() for tag, c in run.curves.items() if tag.startswith(prefix)
        ]
        if curves:
            steps = sorted(set.intersection(*map(set, curves)))
            means[measure] = {step: fmean(curve[step] for curve in curves) for step in steps}
    return means


def _thinned(points: list[float]) -> list[float]:
    """Evenly spaced, and ending on the last."""
    return points[:: -(len(points) // _MOST_POINTS + 1)][::-1]


def arm_styles(results: Sequence[ArmResult]) -> list[dict[str, Any]]:
    """A site keeps its usual colour, unless two arms would then share one."""
    firsts = [result.arm.edit.sites[0] for result in results]
    distinct = len(set(firsts)) == len(firsts)
    return [
        # matplotlib leaves a label that begins with an underscore out of the legend.
        (site_style(firsts[index]) if distinct else series_style(index))
        | {"label": f" {drawable(x.arm.label)}"}
        for index, x in enumerate(results)
    ]


def arm_legend(figure: Figure, axes: Any) -> None:
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    legend_above(figure, axes, columns=4 if longest < 24 else 2 if longest < 52 else 1)
