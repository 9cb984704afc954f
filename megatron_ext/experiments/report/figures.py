"""Draw the figures of a comparison. Call these functions inside `paper_style`.

A panel with nothing to show is left out, and a function returns None if that leaves no panel.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...analysis.evaluation.results import CONFIDENCE
from ...analysis.report.page import Picture
from ...analysis.report.plots import (
    COLOURS,
    GREY,
    counting_axis,
    drawable,
    legend_above,
    panels,
    series_style,
    site_style,
)
from ...geometry.edit import NONE, TRAINING_SITES
from ...run_record import MEASURES, Curve, tag_prefix
from ..comparison.arms import Arm
from ..comparison.paired import Paired
from ..comparison.study import ArmResult
from .numbers import short_count

_MOST_MARKERS, _MOST_POINTS = 20, 500
_LINES = ("-", "--", ":", "-.")


class Styles:
    """Gives an arm one colour and marker, in every figure and at every size. Baselines are grey."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.by_name = {arm.name: site_style(NONE) for arm in arms if not arm.baseline}
        names = [name for name in dict.fromkeys(arm.name for arm in arms) if name not in self.by_name]
        # A site has the colour that it has in every other report.
        self.by_name |= {name: site_style(name) for name in names if name in TRAINING_SITES and name != NONE}
        taken = {style["color"] for style in self.by_name.values()}
        free = (index for index in count() if index >= len(COLOURS) or COLOURS[index] not in taken)
        for name, index in zip((name for name in names if name not in self.by_name), free, strict=False):
            self.by_name[name] = series_style(index) | {
                "linestyle": _LINES[index // len(COLOURS) % len(_LINES)]
            }

    def of(self, arm: Arm, label: str = "", **changes: Any) -> dict[str, Any]:
        # matplotlib leaves a label that begins with an underscore out of the legend.
        return self.by_name[arm.name] | {"label": f" {drawable(label or arm.label)}"} | changes


def loss_picture(results: Sequence[ArmResult], styles: Styles) -> Picture | None:
    losses, gaps = {}, {}
    for result in results:
        tokens = _thinned(list(result.steps.values()))
        if own := {x: loss.mean for x in tokens if (loss := result.loss(x)) and math.isfinite(loss.mean)}:
            losses[result.arm] = own
        if result.against and (found := {x: gap for x in own if (gap := result.against.loss_difference(x))}):
            gaps[result.arm] = found
    if not losses:
        return None
    figure, grid = panels(2 if gaps else 1, height=2.6, sharex=True)
    for arm, own in losses.items():
        grid[0].plot(list(own), list(own.values()), markevery=len(own) // _MOST_MARKERS + 1, **styles.of(arm))
    for arm, found in gaps.items():
        draw_differences(grid[1], found, styles.of(arm))
    labels = results[0].contrast.loss_name.capitalize(), "Loss minus the baseline's"
    for axes, label in zip(grid, labels, strict=False):
        axes.set(xlabel="Training tokens", ylabel=label)
        axes.xaxis.set_major_formatter(lambda tokens, _: short_count(tokens))
    arm_legend(figure, grid[0])
    caption = "The loss during training, as the mean over seeds."
    if gaps:
        caption += (
            " On the right, an arm is better where it is below the grey line. "
            f"Dots are single seeds, and bands are {CONFIDENCE:.0%} intervals."
        )
    return Picture(figure, caption)


def draw_differences(axes: Axes, gaps: Mapping[Any, Paired], style: dict[str, Any]) -> None:
    """Draw an arm's differences from its baseline: the mean, the single seeds, and the interval."""
    places, colour = list(gaps), style["color"]
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.plot(places, [gap.mean for gap in gaps.values()], markevery=len(gaps) // _MOST_MARKERS + 1, **style)
    if all(gap.margin is not None for gap in gaps.values()):
        low, high = zip(*(gap.bounds for gap in gaps.values()), strict=True)
        axes.fill_between(places, low, high, color=colour, alpha=0.12, linewidth=0)
        seeds = [list(gap.by_seed.values()) for gap in gaps.values()]
        axes.plot(places, seeds, ".", color=colour, markersize=2, alpha=0.6)


def rates_picture(results: Sequence[ArmResult], styles: Styles) -> Picture | None:
    losses = {
        x.arm: {rate: x.contrast.choices[x.arm].mean_loss(rate) or math.nan for rate in x.arm.by_rate}
        for x in results
    }
    has_points = any(math.isfinite(loss) for own in losses.values() for loss in own.values())
    if not (has_points and any(arm.is_sweep for arm in losses)):
        return None
    figure, (axes,) = panels(1)
    for arm, own in losses.items():
        axes.plot(list(own), list(own.values()), **styles.of(arm))
    rates = sorted({rate for own in losses.values() for rate in own if rate})
    axes.set(xscale="log", xlabel="Peak learning rate", ylabel=results[0].contrast.loss_name.capitalize())
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    arm_legend(figure, axes)
    return Picture(figure, "Means over seeds. Learning rates at which a seed diverged are not plotted.")


def geometry_picture(results: Sequence[ArmResult], styles: Styles) -> Picture | None:
    measured = {result.arm: geometry_over_training(result) for result in results}
    shown = [measure for measure in MEASURES if any(own.get(measure) for own in measured.values())]
    if not shown:
        return None
    rows = 2 if len(shown) == 4 else 1
    figure, grid = panels(len(shown) // rows, rows=rows, height=2.0, sharex=True)
    for axes, measure in zip(grid, shown, strict=True):
        for arm, own in measured.items():
            curve = own.get(measure, {})
            axes.plot(
                list(curve), list(curve.values()), markevery=len(curve) // _MOST_MARKERS + 1, **styles.of(arm)
            )
        # Flat curves have no margin of their own, and would lie on the frame.
        axes.set(title=MEASURES[measure], ylim=(0, 1.05 * axes.get_ylim()[1]))
    for axes in grid[-len(shown) // rows :]:
        counting_axis(axes, "Step")
    arm_legend(figure, grid[0])
    caption = (
        "The parallel ratio is the norm of an update's parallel part divided by the norm of its "
        "perpendicular part. It is measured before any edit. The self-attention weight is how much a token "
        "attends to itself. Means over layers and seeds."
    )
    return Picture(figure, caption)


def geometry_over_training(result: ArmResult) -> dict[str, Curve]:
    """Return each measure's mean over layers and seeds, at the steps that all of them logged."""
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
    """Return evenly spaced points that end on the last one."""
    return points[:: -(len(points) // _MOST_POINTS + 1)][::-1]


def arm_legend(figure: Figure, axes: Axes) -> None:
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    legend_above(figure, axes, columns=4 if longest < 24 else 2 if longest < 52 else 1)
