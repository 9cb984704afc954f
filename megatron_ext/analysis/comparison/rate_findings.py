"""Turn a sweep of learning rates into its table, its figure and its JSON."""

import math
from dataclasses import asdict
from typing import Any

from ..report.page import Picture, Table
from ..report.plots import legend_above, panels, paper_style
from .figures import arm_styles
from .paired import Comparison
from .rates import RateSweep


class RateFindings:
    def __init__(self, sweep: RateSweep, comparison: Comparison) -> None:
        self.sweep, self.comparison = sweep, comparison
        self.rates = sorted({rate for by_rate in sweep.runs.values() for rate in by_rate})
        untuned = sweep.at_baselines_rate(comparison.baseline.label)
        self.at_baselines = {arm.label: untuned.loss_difference(arm) for arm in untuned.arms}

    def data(self, label: str) -> dict[str, Any]:
        difference = self.at_baselines.get(label)
        return {
            "best": self.sweep.best_rate(label),
            "losses": {f"{rate:g}": self.sweep.loss(label, rate) for rate in self.sweep.runs[label]},
            "difference_at_baselines_rate": difference and asdict(difference),
        }

    def table(self) -> Table:
        rows = []
        for label in (arm.label for arm in self.comparison.arms):
            losses = {rate: self.sweep.loss(label, rate) for rate in self.sweep.runs[label]}
            cells = {
                rate: f"{loss:.4f}" if math.isfinite(loss) else "diverged" for rate, loss in losses.items()
            }
            untuned = "" if (paired := self.at_baselines.get(label)) is None else f"{paired.mean:+.4f}"
            untuned += f" ± {paired.margin:.4f}" if paired and paired.margin is not None else ""
            rows.append(
                [label, *(cells.get(x, "") for x in self.rates), f"{self.sweep.best_rate(label):g}", untuned]
            )
        columns = [
            "edit",
            *(f"rate {rate:g}" for rate in self.rates),
            "best rate",
            "difference at the baseline's rate",
        ]
        caption = (
            f"The mean {self.comparison.loss_name} at each peak rate. In every difference, a seed is "
            "taken at the rate that is best for the other seeds, so the choice does not bias the interval."
        )
        return Table(columns, rows, caption)

    def picture(self) -> Picture:
        with paper_style():
            figure, (axes,) = panels(1)
            for arm, style in zip(self.comparison.arms, arm_styles(self.comparison, 1), strict=True):
                rates = list(self.sweep.runs[arm.label])
                axes.plot(rates, [self.sweep.loss(arm.label, rate) for rate in rates], **style)
            axes.set(xscale="log", xlabel="Peak learning rate", ylabel=self.comparison.loss_name.capitalize())
            axes.set_xticks(self.rates, [f"{rate:g}" for rate in self.rates])
            axes.minorticks_off()
            legend_above(figure, axes, columns=3)
        return Picture(figure, "Means over seeds. A rate at which a seed diverged has no point.")
