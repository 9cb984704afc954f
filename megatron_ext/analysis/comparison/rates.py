"""Choose each arm's learning rate from a sweep, without letting the choice flatter the result."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from ...errors import DirgeoError
from ..curves import TRAINING_LOSS
from .paired import Comparison, label_of
from .runs import Run


def is_sweep(runs: Sequence[Run]) -> bool:
    """Tell whether some edit and seed were trained at more than one rate."""
    return len({(label_of(x), x.seed, x.rate) for x in runs}) > len({(label_of(x), x.seed) for x in runs})


class RateSweep:
    """Takes each seed at the rate that the others choose, since the best of noisy losses is partly luck."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.all_runs = runs
        self.runs: dict[str, dict[float, dict[int, Run]]] = defaultdict(dict)
        for run in sorted(runs, key=lambda run: run.rate):
            if (
                twin := self.runs[label_of(run)].setdefault(run.rate, {}).setdefault(run.seed, run)
            ) is not run:
                raise DirgeoError(
                    f"{twin.folder} and {run.folder} have the same edit, rate and seed. Leave one out."
                )
        sound = [run for run in runs if not run.has_diverged] or runs
        self.tag = min(set.intersection(*(run.validation_tags for run in sound)), default=TRAINING_LOSS)
        shared = set.intersection(*(set(run.curves[self.tag]) for run in sound))
        if not shared:
            raise DirgeoError("The runs share no step with a loss. Give them one --eval-interval.")
        self.step = max(shared)

    def loss(self, label: str, rate: float, without: int | None = None) -> float:
        """Return the mean over seeds, which is infinite if one of them diverged."""
        runs = [run for seed, run in self.runs[label][rate].items() if seed != without]
        return (
            fmean(math.inf if x.has_diverged else x.curves[self.tag][self.step] for x in runs)
            if runs
            else math.inf
        )

    def best_rate(self, label: str) -> float:
        return min(self.runs[label], key=lambda rate: self.loss(label, rate))

    def at_own_rates(self) -> Comparison:
        runs = [run for run in self.all_runs if run.rate == self._rate_for(label_of(run), run.seed)]
        return Comparison(runs, cross_validated=True)

    def at_baselines_rate(self, baseline: str) -> Comparison:
        runs = [run for run in self.all_runs if run.rate == self._rate_for(baseline, run.seed)]
        return Comparison(sorted(runs, key=lambda run: label_of(run) != baseline), cross_validated=True)

    def warnings(self) -> Iterator[str]:
        for label, by_rate in self.runs.items():
            if (best := self.best_rate(label)) in (min(by_rate), max(by_rate)):
                side = "highest" if best == max(by_rate) else "lowest"
                yield f"The best rate of {label}, {best:g}, is the {side} that was tried. Try one beyond it."
            if len({frozenset(by_seed) for by_seed in by_rate.values()}) > 1:
                yield f"The rates of {label} do not all have the same seeds, which can change the choice."

    def _rate_for(self, label: str, seed: int) -> float | None:
        rates = [rate for rate, by_seed in self.runs[label].items() if seed in by_seed]
        # With one seed there are no others, and no interval to bias.
        return min(
            rates, key=lambda x: (self.loss(label, x, without=seed), self.loss(label, x)), default=None
        )
