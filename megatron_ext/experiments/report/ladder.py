"""Make a ladder's table and its figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from ...analysis.report.page import Picture, Table
from ...analysis.report.plots import GREY, panels
from ..ladder.trend import Size, Trend
from .figures import Styles, arm_legend
from .numbers import with_bounds
from .tables import filled_table

EXPLANATION = (
    "The compute multiplier says how many times more compute the baseline needs to reach the same loss as "
    "the arm. Above 1, the arm saves compute. A forecast extrapolates the multiplier's trend. The "
    "forecast's interval includes the noise of these runs, and the usual scatter of real runs around such "
    "a trend. It cannot include an effect that appears only in larger models."
)


def ladder_table(sizes: Sequence[Size], trends: Sequence[Trend]) -> Table:
    rows = []
    for size in sizes:
        parameters, loss = size.baseline.arm.example.parameters, size.baseline.loss()
        found = {x.name: x.multipliers.get(size.name) for x in trends}
        rows.append(
            {
                "size": size.name,
                "parameters": f"{parameters:,}" if parameters else "",
                "tokens": f"{size.baseline.contrast.tokens:,.0f}" if size.compute else "",
                "FLOPs": f"{size.compute:.1e}" if size.compute else "",
                "baseline's loss": f"{loss.mean:.4f}" if loss else "",
                **{f"multiplier of {name}": with_bounds(x) if x else "" for name, x in found.items()},
            }
        )
    has_multipliers = any(trend.multipliers for trend in trends)
    return filled_table(rows, "The sizes. A compute multiplier above 1 is a gain." if has_multipliers else "")


def ladder_picture(sizes: Sequence[Size], trends: Sequence[Trend], styles: Styles) -> Picture | None:
    """Draw the ladder, or return None until two sizes have finished. Call it inside `paper_style`."""
    known = {
        x.compute: loss.mean for x in sizes if x.baseline.contrast.is_final and (loss := x.baseline.loss())
    }
    if len(known) < 2:
        return None
    fitted = [trend for trend in trends if trend.multipliers or trend.forecast]
    figure, grid = panels(2 if fitted else 1, height=2.6)
    losses, baseline = grid[0], sizes[0].baseline
    losses.plot(list(known), list(known.values()), linestyle="", **styles.of(baseline.arm, baseline.arm.name))
    caption = (
        "The final loss against compute. An arm's extra step time counts as compute, and moves its point to "
        "the right."
    )
    if law := next((trend.scaling for trend in trends if trend.scaling), None):
        along = np.geomspace(min(known), 1.3 * max(known))
        losses.plot(along, law.baseline_loss(along), color=GREY, linewidth=0.8)
        caption += " The line is the baseline's scaling law."
    for trend in (trend for trend in trends if trend.rungs):
        ends = [np.mean([rung.losses[seed] + gap for seed, gap in rung.gaps.items()]) for rung in trend.rungs]
        costs = [rung.compute * rung.time_ratio for rung in trend.rungs]
        losses.plot(costs, ends, **styles.of(trend.arm, trend.name, linestyle=""))
    _compute_axis(losses, baseline.contrast.loss_name.capitalize(), list(known))
    if fitted:
        _draw_multipliers(grid[1], fitted, styles)
        _compute_axis(grid[1], "Compute multiplier", [*known, *{x.target for x in fitted if x.forecast}])
        caption += " On the right, a multiplier above 1 is a gain."
        caption += " A hollow point is a forecast." if any(trend.forecast for trend in fitted) else ""
    arm_legend(figure, losses)
    return Picture(figure, caption)


def _draw_multipliers(axes: Axes, trends: Sequence[Trend], styles: Styles) -> None:
    axes.axhline(1, color=GREY, linewidth=0.8)
    for index, trend in enumerate(trends):
        style = styles.of(trend.arm, markersize=4)
        aside = 1.06 ** (index - (len(trends) - 1) / 2)
        points = [
            (compute, trend.multipliers[size.name], style["color"])
            for size, compute in zip(trend.sizes, trend.computes, strict=True)
            if size.name in trend.multipliers
        ]
        points += [(trend.target, trend.forecast[0], "white")] if trend.forecast else []
        for compute, found, fill in points:
            axes.vlines(compute * aside, found.low, found.high, color=style["color"], linewidth=1)
            axes.plot(compute * aside, found.value, markerfacecolor=fill, **style)


def _compute_axis(axes: Axes, title: str, computes: Sequence[float]) -> None:
    axes.set(xscale="log", xlabel="Training FLOPs", ylabel=title)
    # Labels of sizes that lie close together would overlap.
    gap, ticks = (max(computes) / min(computes)) ** 0.2, [max(computes)]
    for compute in sorted(computes, reverse=True):
        if compute * gap <= ticks[-1]:
            ticks.append(compute)
    axes.set_xticks(ticks, [f"{tick:.1e}".replace("e+", "e") for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
