"""Choose an arm's learning rate from a sweep, without letting the choice bias the result."""

import math
from collections.abc import Callable
from statistics import fmean

from ..runs import Run
from .arms import Arm


class RateChoice:
    """Selects each seed's rate by leave-one-out validation, since the best of noisy losses is partly luck."""

    def __init__(self, arm: Arm, loss: Callable[[Run], float | None]) -> None:
        self.arm = arm
        self.losses = {
            rate: {
                seed: value
                for seed, run in runs.items()
                if (value := loss(run)) is not None and not (arm.is_sweep and run.has_diverged)
            }
            for rate, runs in arm.by_rate.items()
        }
        """Rate -> seed -> loss, for the runs that can be compared."""
        self.unstable = {
            rate for rate, runs in arm.by_rate.items() if any(x.has_diverged for x in runs.values())
        }

    def chosen(self, with_unstable: bool = False) -> dict[int, Run]:
        """Return each seed's run. A seed that lacks the chosen rate is left out; no worse rate is used."""
        seeds = sorted({seed for losses in self.losses.values() for seed in losses})
        return self.at({seed: self.best(seed, with_unstable) for seed in seeds})

    def at(self, rates: dict[int, float | None]) -> dict[int, Run]:
        """Return each seed's run at the given rate, where there is one."""
        usable = {seed: rate for seed, rate in rates.items() if rate is not None and rate in self.losses}
        return {
            seed: self.arm.by_rate[rate][seed] for seed, rate in usable.items() if seed in self.losses[rate]
        }

    def best(self, without: int | None = None, with_unstable: bool = False) -> float | None:
        """Return the rate with the lowest loss.

        A rate at which a seed diverged is skipped, unless that happened at every rate.
        """
        rates = [rate for rate, losses in self.losses.items() if losses]
        rates = [rate for rate in rates if with_unstable or rate not in self.unstable] or rates
        best = None
        for rate in rates:
            if best is None or self._is_better(self.losses[rate], self.losses[best], without):
                best = rate
        return best

    @staticmethod
    def _is_better(new: dict[int, float], old: dict[int, float], without: int | None) -> bool:
        """Compare two rates on the same seeds, since a seed's luck can exceed what a rate changes."""
        shared = sorted(new.keys() & old.keys())
        if seeds := [seed for seed in shared if seed != without] or shared:
            return sum(new[seed] - old[seed] for seed in seeds) < 0
        return fmean(new.values()) < fmean(old.values())

    def mean_loss(self, rate: float) -> float | None:
        """Return the mean over seeds: infinite if one diverged, and None if none can be compared."""
        if rate in self.unstable:
            return math.inf
        return fmean(self.losses[rate].values()) if self.losses[rate] else None

    def beyond_the_edge(self) -> float | None:
        """Return the next rate to try, if the best one is the highest or the lowest of a sweep."""
        rates, best = list(self.arm.by_rate), self.best()
        if not (self.arm.is_sweep and best) or best not in (rates[0], rates[-1]):
            return None
        return best * 2 if best == rates[-1] else best / 2

    def untried(self) -> list[float]:
        """Return the rates that might be the best, and have no result."""
        return [
            rate
            for rate, runs in self.arm.by_rate.items()
            if not self.losses[rate] and not all(run.has_diverged for run in runs.values())
        ]
