"""Fit the baseline's scaling law, and say how much compute an arm's gain is worth on it.

The law is `loss = floor + excess · compute ** -exponent`. An arm's multiplier at one size is the compute that
the baseline needs to reach the arm's loss, over the arm's own cost. Its logarithm is taken to be a line in
that of the compute. Intervals come from refitting both to draws around the measured means, from Student's
distribution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...analysis.evaluation.results import CONFIDENCE

DRAWS = 4000
_EXPONENTS = np.geomspace(0.005, 1, 60)
_USUAL_EXPONENTS = 0.05, 0.35
"""Two sizes cannot show a law's curvature, so it is drawn from a range around the published ones."""


class Rung(NamedTuple):
    """One size: the baseline's compute and losses, the arm's losses minus those, and its time ratio."""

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
        """The first draw is the measurement itself. One with no answer may lie on either side."""
        tail = (1 - CONFIDENCE) / 2
        low, high = (
            float(np.quantile(np.where(np.isnan(draws), lost, draws), share, method="nearest"))
            for lost, share in ((-math.inf, tail), (math.inf, 1 - tail))
        )
        return cls(float(draws[0]), low, high)

    @property
    def is_bounded(self) -> bool:
        return all(map(math.isfinite, (self.value, self.low, self.high)))


class Scaling:
    """Needs two sizes or more, and a second seed at one of them."""

    def __init__(self, rungs: Sequence[Rung]) -> None:
        random = np.random.default_rng(0)  # the same runs give the same report
        logs = np.log([rung.compute for rung in rungs])
        self.centre, self.x = float(logs.mean()), logs - logs.mean()
        self._fit_law(_draw_means(_without_seeds_luck([rung.losses for rung in rungs]), random), random)
        gaps = _draw_means(_pooled([rung.gaps for rung in rungs]), random)
        with np.errstate(all="ignore"):
            worth = -np.log1p(gaps / self._excess_at(self.x)) / self.exponent[:, None]
        # A baseline that does not improve with size has no price for a loss.
        self.worth = np.where(self.excess[:, None] > 0, worth, math.nan) - np.log(
            [x.time_ratio for x in rungs]
        )
        """The logarithm of the multiplier, by draw and size."""
        self.level, self.slope = self._fit_line(random)

    def _fit_law(self, losses: np.ndarray, random: np.random.Generator) -> None:
        centred = losses - losses.mean(1, keepdims=True)
        if len(self.x) > 2:
            shapes = np.exp(-_EXPONENTS[:, None] * self.x)
            shapes -= shapes.mean(1, keepdims=True)
            self.exponent = _EXPONENTS[((centred @ shapes.T) ** 2 / (shapes**2).sum(1)).argmax(1)]
        else:
            self.exponent = np.r_[np.mean(_USUAL_EXPONENTS), random.uniform(*_USUAL_EXPONENTS, DRAWS - 1)]
        shape = np.exp(-self.exponent[:, None] * self.x)
        varying = shape - shape.mean(1, keepdims=True)
        self.excess = (centred * varying).sum(1) / (varying**2).sum(1)
        self.floor = losses.mean(1) - self.excess * shape.mean(1)

    def _excess_at(self, x: np.ndarray) -> np.ndarray:
        return self.excess[:, None] * np.exp(-self.exponent[:, None] * x)

    def _fit_line(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sizes that scatter about the line by more than their seeds explain widen the interval."""
        x, worth = self.x, self.worth
        if len(x) > 2 and np.isfinite(worth).all(1).mean() > CONFIDENCE:
            misses = worth - worth.mean(1, keepdims=True) - np.outer(worth @ x / (x @ x), x)
            explained = np.nanmean((misses - misses[0]) ** 2, 0).sum()
            scatter = math.sqrt(max((misses[0] ** 2).sum() - explained, 0) / (len(x) - 2))
            worth = (
                worth + scatter * np.r_[np.zeros((1, len(x))), random.standard_normal((DRAWS - 1, len(x)))]
            )
        return worth.mean(1), worth @ x / (x @ x)

    def multiplier(self) -> Interval:
        """Over the ladder, as the geometric mean of its sizes."""
        return _exponential(self.worth.mean(1))

    def multiplier_of_size(self, index: int) -> Interval:
        return _exponential(self.worth[:, index])

    def growth(self) -> Interval:
        """The factor on the multiplier for ten times the compute."""
        return _exponential(self.slope * math.log(10))

    def forecast(self, compute: float) -> tuple[Interval, Interval]:
        """Return the multiplier there, and the change in loss at equal cost."""
        x = math.log(compute) - self.centre
        worth = self.level + self.slope * x
        with np.errstate(all="ignore"):
            change = self._excess_at(np.array([x]))[:, 0] * np.expm1(-self.exponent * worth)
        return _exponential(worth), Interval.of(change)

    def baseline_loss(self, compute: np.ndarray) -> np.ndarray:
        return self.floor[0] + self._excess_at(np.log(compute) - self.centre)[0]


def _exponential(logarithms: np.ndarray) -> Interval:
    with np.errstate(over="ignore"):
        return Interval.of(np.exp(logarithms))


class _Means(NamedTuple):
    means: np.ndarray
    counts: np.ndarray
    squares: float
    freedom: int


def _pooled(by_size: Sequence[dict[int, float]]) -> _Means:
    """Take the noise to be the same at every size, since a few seeds cannot measure it at each."""
    values = [np.array(list(by_seed.values())) for by_seed in by_size]
    counts = np.array([len(x) for x in values])
    squares = sum(((x - x.mean()) ** 2).sum() for x in values)
    return _Means(np.array([x.mean() for x in values]), counts, squares, int((counts - 1).sum()))


def _without_seeds_luck(by_size: Sequence[dict[int, float]]) -> _Means:
    """A seed picks the validation batches at every size. That moves the law up or down, and not its slope."""
    seeds = sorted(set.intersection(*map(set, by_size)))
    if len(seeds) < 2:
        return _pooled(by_size)
    luck = {seed: np.mean([by_seed[seed] for by_seed in by_size]) for seed in seeds}
    level = np.mean(list(luck.values()))
    found = _pooled([{seed: by_seed[seed] - luck[seed] + level for seed in seeds} for by_seed in by_size])
    return found._replace(freedom=found.freedom - (len(seeds) - 1))


def _draw_means(found: _Means, random: np.random.Generator) -> np.ndarray:
    """Return means that the truth might have, by draw and size. The first are the measured ones."""
    spread = np.sqrt(found.squares / random.chisquare(found.freedom, (DRAWS - 1, 1)) / found.counts)
    return np.vstack([found.means, found.means + spread * random.standard_normal(spread.shape)])
