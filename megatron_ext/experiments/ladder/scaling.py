"""Fit the baseline's scaling law, and compute how much compute an arm's gain is worth on it.

The law is `loss = floor + excess · compute ** -exponent`. An arm's multiplier at one size is the compute that
the baseline needs to reach the arm's loss, divided by the arm's own cost. The logarithm of the multiplier is
modelled as a nearly straight line in the logarithm of the compute.

Real runs scatter around both curves, and a few sizes cannot measure by how much. So the fit is Bayesian. It
draws the scatter from priors based on published runs, and weighs each draw by how well it explains the data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...analysis.evaluation.results import CONFIDENCE

DRAWS = 4000
_EXPONENT = 0.15, 0.5
"""The median of a log-normal prior and the deviation of its logarithm. Published laws have 0.05 to 0.35."""
_LAW_SCATTER = 0.015, 0.7
"""The same two numbers for the distance of a size's loss from the law, in nats.

Published runs have 0.008 to 0.04.
"""
_GAP_SCATTER = 0.001, 0.12
"""The range of a log-uniform prior for the distance of an arm's gain from its trend, in nats."""
_ODD_CHANCE, _ODD_LAW, _ODD_GAP = 0.3, 15, 5
"""The probability that the smallest size is an outlier, and the factors on its two scatters in that case."""
_BEND = 0.12
"""The deviation of the rate at which the trend's slope changes.

For a gain that is constant in nats, this rate equals the law's exponent.
"""


class Rung(NamedTuple):
    """One size: the baseline's compute and losses, the arm's loss differences, and the arm's time ratio."""

    compute: float
    losses: dict[int, float]
    gaps: dict[int, float]
    time_ratio: float = 1


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: np.ndarray) -> "Interval":
        """Return the median and the central interval. A draw that is NaN may lie on either side."""
        tail, lost = (1 - CONFIDENCE) / 2, np.isnan(draws)
        low = np.quantile(np.where(lost, -math.inf, draws), tail, method="nearest")
        high = np.quantile(np.where(lost, math.inf, draws), 1 - tail, method="nearest")
        return cls(math.nan if lost.all() else float(np.median(draws[~lost])), float(low), float(high))

    @property
    def is_bounded(self) -> bool:
        return all(map(math.isfinite, (self.value, self.low, self.high)))


class Scaling:
    """The fit of one arm's ladder. It needs two or more sizes, smallest first, and two seeds at some size."""

    def __init__(self, rungs: Sequence[Rung]) -> None:
        self.random = np.random.default_rng(0)  # the same runs give the same report
        logs = np.log([rung.compute for rung in rungs])
        self.centre, self.x = float(logs.mean()), logs - logs.mean()
        self.costs = np.log([rung.time_ratio for rung in rungs])
        with np.errstate(all="ignore"):
            self._fit_law(_without_seeds_luck([rung.losses for rung in rungs]))
            self._fit_trend(_pooled([rung.gaps for rung in rungs]))

    def _fit_law(self, losses: "_Means") -> None:
        exponent = self._log_normal(*_EXPONENT)
        scatter = self._log_normal(*_LAW_SCATTER)[:, None] * self._oddness(_ODD_LAW)
        # In this form the coefficients are the loss and its slope at the centre, whatever the exponent.
        shape = np.expm1(-exponent[:, None] * self.x) / exponent[:, None]
        variance = scatter**2 + losses.squares / losses.freedom / losses.counts
        fit = _Regression(shape, losses.means, variance)
        kept = self._resample(fit.log_evidence)
        level, slope = fit.draw(self.random, kept)
        self.exponent = exponent[kept]
        # If the baseline does not improve with size, a loss cannot be converted to compute.
        self.excess = np.where(slope > 0, slope / self.exponent, math.nan)
        self.floor = level - self.excess

    def _fit_trend(self, gaps: "_Means") -> None:
        random, exponent = self.random, self.exponent[:, None]
        noise = gaps.squares / random.chisquare(gaps.freedom, (DRAWS, 1)) / gaps.counts
        scatter = np.exp(random.uniform(np.log(_GAP_SCATTER[0]), np.log(_GAP_SCATTER[1]), DRAWS))
        bend = random.normal(0, _BEND, DRAWS)
        variance = noise + (scatter[:, None] * self._oddness(_ODD_GAP)) ** 2
        # Two sizes always lie on a line, so they are compared with their mean.
        shape = _bent(self.x, bend[:, None]) if len(self.x) > 2 else None

        worth = self._worth(gaps.means)
        # How far the loss falls per unit of worth. It uses the mean worth, since each size's own worth
        # would give more weight to the sizes at which the arm was unlucky.
        fall = exponent * self._excess_at(self.x + worth.mean(1, keepdims=True))
        typical_worth, typical_fall = _median(worth), _median(fall)
        kept = self._resample(_Regression(shape, typical_worth, variance / typical_fall**2).log_evidence)

        fit = _Regression(None if shape is None else shape[kept], worth, variance[kept] / fall**2)
        self.level, self.slope = fit.draw(random)
        self.bend, self.offset = bend[kept], scatter[kept] * random.standard_normal(DRAWS)
        self.worth = self._worth(gaps.means + np.sqrt(noise) * random.standard_normal(noise.shape))
        """The logarithm of the multiplier, by draw and size."""

    def _worth(self, gaps: np.ndarray) -> np.ndarray:
        return -np.log1p(gaps / self._excess_at(self.x)) / self.exponent[:, None] - self.costs

    def _excess_at(self, x: np.ndarray) -> np.ndarray:
        return self.excess[:, None] * np.exp(-self.exponent[:, None] * x)

    def _log_normal(self, median: float, deviation: float) -> np.ndarray:
        return self.random.lognormal(math.log(median), deviation, DRAWS)

    def _oddness(self, factor: float) -> np.ndarray:
        """Return the factor on the scatter, by draw and size. With two sizes, no outlier can be detected."""
        factors = np.ones((DRAWS, len(self.x)))
        if len(self.x) > 2:
            factors[self.random.random(DRAWS) < _ODD_CHANCE, 0] = factor
        return factors

    def _resample(self, log_weights: np.ndarray) -> np.ndarray:
        """Resample the draws in proportion to their weights, and return their indexes."""
        if not np.isfinite(log_weights).all():  # there is no fit, and every interval will be unbounded
            return np.arange(DRAWS)
        weights = np.exp(log_weights - log_weights.max())
        return self.random.choice(DRAWS, DRAWS, p=weights / weights.sum())

    @property
    def has_law(self) -> bool:
        """Whether the baseline's loss clearly falls with size."""
        return bool(np.isnan(self.excess).mean() < (1 - CONFIDENCE) / 2)

    def multiplier(self) -> Interval:
        """Return the trend's geometric mean over the ladder's sizes."""
        return _exponential(self.level + self.slope * _bent(self.x, self.bend[:, None]).mean(1))

    def multiplier_of_size(self, index: int) -> Interval:
        return _exponential(self.worth[:, index])

    def growth(self) -> Interval:
        """Return the factor on the multiplier for ten times the compute, at the ladder's centre."""
        return _exponential(self.slope * math.log(10))

    def forecast(self, compute: float) -> tuple[Interval, Interval]:
        """Return the multiplier that a run of this size would measure, and its loss change at equal cost."""
        x = np.array([math.log(compute) - self.centre])
        with np.errstate(all="ignore"):
            excess = self._excess_at(x)[:, 0]
            worth = self.level + self.slope * _bent(x, self.bend) + self.offset / (self.exponent * excess)
            change = excess * np.expm1(-self.exponent * worth)
        return _exponential(worth), Interval.of(change)

    def baseline_loss(self, compute: np.ndarray) -> np.ndarray:
        return _median(self.floor[:, None] + self._excess_at(np.log(compute) - self.centre))


class _Regression:
    """Weighted least squares of `y = level + slope · x`, for each draw. With no `x`, the slope is zero."""

    def __init__(self, x: np.ndarray | None, y: np.ndarray, variance: np.ndarray) -> None:
        weights = 1 / variance
        self.total = weights.sum(1)
        self.y_mean = (weights * y).sum(1) / self.total
        self.x_mean = self.slope = self.slope_error = np.zeros(len(weights))
        misses = y - self.y_mean[:, None]
        if x is not None:
            self.x_mean = (weights * x).sum(1) / self.total
            x = x - self.x_mean[:, None]
            self.slope_error = (weights * x**2).sum(1) ** -0.5
            self.slope = (weights * x * misses).sum(1) * self.slope_error**2
            misses = misses - self.slope[:, None] * x
        self.log_evidence = (np.log(weights).sum(1) - (weights * misses**2).sum(1) - np.log(self.total)) / 2
        """How likely the data are under these variances, with a flat prior on the level and the slope."""
        if x is not None:
            self.log_evidence += np.log(self.slope_error)

    def draw(
        self, random: np.random.Generator, kept: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a level and a slope that might be the true ones, for each kept draw."""
        slope = self.slope[kept] + self.slope_error[kept] * random.standard_normal(DRAWS)
        mean = self.y_mean[kept] + random.standard_normal(DRAWS) / np.sqrt(self.total[kept])
        return mean - slope * self.x_mean[kept], slope


def _bent(x: np.ndarray, bend: np.ndarray) -> np.ndarray:
    return np.expm1(bend * x) / bend


def _median(draws: np.ndarray) -> np.ndarray:
    """Return each column's median over the draws that have no NaN."""
    whole = draws[~np.isnan(draws).any(1)]
    return np.median(whole, 0) if len(whole) else draws[0]


def _exponential(logarithms: np.ndarray) -> Interval:
    with np.errstate(over="ignore"):
        return Interval.of(np.exp(logarithms))


class _Means(NamedTuple):
    means: np.ndarray
    counts: np.ndarray
    squares: float
    freedom: int


def _pooled(by_size: Sequence[dict[int, float]]) -> _Means:
    """Return each size's mean, and the noise between seeds pooled over all sizes.

    A few seeds cannot measure the noise at each size, so it is assumed to be the same.
    """
    values = [np.array(list(by_seed.values())) for by_seed in by_size]
    counts = np.array([len(x) for x in values])
    squares = sum(((x - x.mean()) ** 2).sum() for x in values)
    return _Means(np.array([x.mean() for x in values]), counts, squares, int((counts - 1).sum()))


def _without_seeds_luck(by_size: Sequence[dict[int, float]]) -> _Means:
    """Remove what a seed adds to the loss at every size, since that does not change the law's slope."""
    seeds = sorted(set.intersection(*map(set, by_size)))
    if len(seeds) < 2:
        return _pooled(by_size)
    luck = {seed: np.mean([by_seed[seed] for by_seed in by_size]) for seed in seeds}
    level = np.mean(list(luck.values()))
    found = _pooled([{seed: by_seed[seed] - luck[seed] + level for seed in seeds} for by_seed in by_size])
    return found._replace(freedom=found.freedom - (len(seeds) - 1))
