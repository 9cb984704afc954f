"""Turn a ladder into its part of the report: a table, a figure and JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from ...analysis.evaluation.results import CONFIDENCE
from ...analysis.report.page import Picture, Table
from ...analysis.report.plots import GREY, drawable, legend_above, panels, paper_style, series_style
from .scaling import Interval
from .trend import Size, Trend, shown

EXPLANATION = (
    "An arm's compute multiplier is how much compute the baseline would need to reach the "
    "arm's loss, over what "
    "the arm itself costs, its extra step time included. Above 1 is a gain. It is read from the baseline's "
    f"scaling law over these sizes. Brackets hold {CONFIDENCE:.0%} intervals. "
    "A forecast carries the trend of "
    "the multiplier on: its interval covers the noise of these runs, "
    "and not a change that only larger models show."
)


def _multipliers(trend: Trend) -> dict[str, Interval]:
    scaling = trend.scaling
    return {size.name: scaling.multiplier_of_size(i) for i, size in enumerate(trend.sizes)} if scaling else {}


def ladder_table(sizes: Sequence[Size], trends: Sequence[Trend]) -> Table:
    by_size = [_multipliers(trend) for trend in trends]
    rows = []
    for size in sizes:
        parameters, loss = size.baseline.arm.example.parameters, size.baseline.loss()
        work = [f"{size.baseline.contrast.tokens:,.0f}", f"{size.compute:.1e}"] if size.compute else ["", ""]
        facts = [f"{parameters:,}" if parameters else "", *work]
        cells = [shown(each[size.name]) if size.name in each else "n/a" for each in by_size]
        rows.append([size.name, *facts, f"{loss.mean:.4f}" if loss else "", *cells])
    columns = ["size", "parameters", "tokens", "FLOPs", "baseline's loss", *(x.name for x in trends)]
    return Table(columns, rows, "Each arm's compute multiplier at each size. Above 1 is a gain.")


def ladder_picture(sizes: Sequence[Size], trends: Sequence[Trend]) -> Picture:
    caption = (
        "Left: the last loss against compute, with the baseline's fitted law. "
        "An arm's extra step time moves it "
        "to the right. Right: the compute multiplier with its interval. A hollow point is a forecast."
    )
    with paper_style():
        return Picture(_figure(sizes, trends), caption)


def _figure(sizes: Sequence[Size], trends: Sequence[Trend]) -> Figure:
    figure, (losses, multipliers) = panels(2, height=2.8)
    known = {size.compute: loss.mean for size in sizes if (loss := size.baseline.loss())}
    label = f" {drawable(sizes[0].baseline.arm.name)}"
    losses.plot(list(known), list(known.values()), "x", color=GREY, markersize=5, label=label)
    if law := next((trend.scaling for trend in trends if trend.scaling), None):
        along = np.geomspace(min(known), 1.3 * max(known))
        losses.plot(along, law.baseline_loss(along), color=GREY, linewidth=0.8)
    multipliers.axhline(1, color=GREY, linewidth=0.8)
    for index, trend in enumerate(trends):
        style = series_style(index + 1)  # as in the loss curves, where the baseline comes first
        aside = 1.04 ** (index - (len(trends) - 1) / 2)
        ends = [np.mean([rung.losses[seed] + gap for seed, gap in rung.gaps.items()]) for rung in trend.rungs]
        costs = [rung.compute * rung.time_ratio for rung in trend.rungs]
        losses.plot(costs, ends, linestyle="", label=f" {drawable(trend.name)}", **style)
        points = [
            (x.compute, y, style["color"])
            for x, y in zip(trend.rungs, _multipliers(trend).values(), strict=False)
        ]
        points += [(trend.target, trend.forecast[0], "white")] if trend.forecast else []
        for compute, found, fill in (point for point in points if point[1].is_bounded):
            multipliers.vlines(compute * aside, found.low, found.high, color=style["color"], linewidth=1)
            multipliers.plot(compute * aside, found.value, markerfacecolor=fill, markersize=4, **style)
    for axes, title in (
        (losses, sizes[0].baseline.contrast.loss_name.capitalize()),
        (multipliers, "Compute multiplier"),
    ):
        axes.set(xscale="log", xlabel="Training FLOPs", ylabel=title)
        ticks = [*known, *{x.target for x in trends if x.forecast and axes is multipliers}]
        axes.set_xticks(ticks, [f"{tick:.1e}".replace("e+", "e") for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
    legend_above(figure, losses, columns=4 if max((len(x.name) for x in trends), default=0) < 24 else 2)
    return figure


def ladder_data(sizes: Sequence[Size], trends: Sequence[Trend]) -> dict[str, Any]:
    by_size = {trend.name: _multipliers(trend) for trend in trends}
    return {
        "sizes": [
            {
                "name": size.name,
                "parameters": size.baseline.arm.example.parameters,
                "tokens": size.baseline.contrast.tokens,
                "flops": size.compute,
                "arms": [result.arm.label for result in (size.baseline, *size.results)],
                "multipliers": {arm: asdict(x[size.name]) for arm, x in by_size.items() if size.name in x},
            }
            for size in sizes
        ],
        "trends": [
            {
                "arm": trend.name,
                "sentence": trend.sentence(),
                "multiplier": trend.scaling and asdict(trend.scaling.multiplier()),
                "is_gain": trend.is_gain,
                "with_size": trend.with_size,
                "along_a_run": trend.along_a_run,
                "target_flops": trend.target,
                "forecast": trend.forecast
                and {"multiplier": asdict(trend.forecast[0]), "loss_change": asdict(trend.forecast[1])},
            }
            for trend in trends
        ],
    }
