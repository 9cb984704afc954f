"""Find the sizes among a study's runs, and follow each arm's gain over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from ...settings.definition import Part
from ..comparison.differences import defines_model_or_data, differences
from ..comparison.paired import Paired
from ..comparison.study import ArmResult, Judged, Study
from ..runs import Run
from .reach import FEWEST_SIZES, Shortfall, Target, shortfall
from .scaling import Interval, Rung, Scaling

WIDEST_INTERVAL = 10
"""A multiplier is not shown if the ends of its interval are further apart than this factor."""
HOLDS_WITH_SIZE, HOLDS_ALONG_A_RUN = 1.15, 0.33
"""A gain holds if ten times the compute moves its multiplier by less than this factor, or the second half of
a run moves it by less than this share."""
GROWS, HOLDS, SHRINKS, UNCLEAR = "grows", "holds", "shrinks", "cannot tell"
_SAME_COMPUTE = 1.2
_OF_A_SIZE = ("seq_length", "phase_transition_iterations")
"""The settings of the data in which sizes may differ."""


class NoFit(Enum):
    """Why the runs give no multiplier, or no forecast."""

    ONE_SIZE = auto()
    ONE_SEED = auto()
    FLAT_LAW = auto()
    TOO_WIDE = auto()


@dataclass(frozen=True)
class Size:
    name: str
    baseline: ArmResult
    results: list[Judged]
    """The other arms."""
    flops_per_token: float

    @property
    def compute(self) -> float:
        return self.flops_per_token * self.baseline.contrast.tokens


def other_data(study: Study) -> list[str]:
    """List the data settings in which the baselines differ. Any such difference rules out a ladder."""
    first, *others = [x.arm.example for x in study.baselines if x.arm.example.has_trained] or [study.runs[0]]
    found = (x for other in others for x in differences(first, other) if defines_model_or_data(x))
    return sorted({x.name for x in found if x.part is not Part.MODEL and x.name not in _OF_A_SIZE})


def sizes_of(study: Study) -> list[Size]:
    """Return the sizes, smallest first, or none if the baselines do not form a ladder on the same data."""
    if len(study.baselines) < 2 or other_data(study):
        return []
    examples = [x.arm.example for x in study.baselines]
    is_recorded = all(run.flops_per_token for run in examples if run.has_trained)  # one measure for all
    sizes = [
        Size(
            name=base.arm.size or base.arm.label,
            baseline=base,
            results=study.compared_with(base),
            flops_per_token=(run.flops_per_token or 0) if is_recorded else estimated_flops(run),
        )
        for base, run in zip(study.baselines, examples, strict=True)
    ]
    if not all(size.compute for size in sizes if size.baseline.runs):
        return []
    return sorted(sizes, key=lambda size: size.compute or math.inf)


def estimated_flops(run: Run) -> float:
    """Count a token's forward and backward FLOPs in a dense model, for a run that kept no record."""

    def number(name: str) -> float:
        return run.settings.get(name) or 0

    width = number("hidden_size")
    mlp = (number("ffn_hidden_size") or 4 * width) * (3 if run.settings.get("swiglu") else 2)
    layer = 4 * width + mlp + number("seq_length")
    return 6 * width * (number("num_layers") * layer + number("padded_vocab_size"))


class Trend:
    """One arm over the sizes. It uses only the sizes at which the comparison is finished and fair."""

    def __init__(self, name: str, sizes: Sequence[Size], target: Target) -> None:
        self.name, self.all_sizes = name, sizes
        self.results = {size.name: x for size in sizes for x in size.results if x.arm.name == name}
        self.arm = next(iter(self.results.values())).arm
        """The arm at its smallest size."""
        self.sizes = [x for x in sizes if (own := self.results.get(x.name)) and own.verdict.is_fair]
        self.left_out = [size.name for size in sizes if size not in self.sizes]
        self.rungs = [_rung(size, self.results[size.name]) for size in self.sizes]
        self.untimed = [x.name for x in self.sizes if not self.results[x.name].cost.ratio]
        if self.untimed:  # a cost that noise put on one size alone would tilt the trend
            highest = max(rung.time_ratio for rung in self.rungs)
            self.rungs = [rung._replace(time_ratio=highest) for rung in self.rungs]
        self.computes = [rung.compute for rung in self.rungs]
        self.target = target.compute(max(size.compute for size in sizes))

    @cached_property
    def no_multiplier(self) -> NoFit | None:
        if len(self.rungs) < 2 or self.computes[-1] < _SAME_COMPUTE * self.computes[0]:
            return NoFit.ONE_SIZE
        if all(len(rung.gaps) < 2 for rung in self.rungs):
            return NoFit.ONE_SEED
        if not self._scaling.has_law:
            return NoFit.FLAT_LAW
        return None if is_telling(self._scaling.multiplier()) else NoFit.TOO_WIDE

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling(self.rungs)

    @property
    def scaling(self) -> Scaling | None:
        return None if self.no_multiplier else self._scaling

    @cached_property
    def no_forecast(self) -> NoFit | Shortfall | None:
        if reason := self.no_multiplier or shortfall(self.computes, self.target):
            return reason
        return None if is_telling(self._scaling.forecast(self.target)[0]) else NoFit.TOO_WIDE

    @cached_property
    def forecast(self) -> tuple[Interval, Interval] | None:
        """The multiplier at the target, and the change in loss there at equal cost."""
        return None if self.no_forecast else self._scaling.forecast(self.target)

    @cached_property
    def multipliers(self) -> dict[str, Interval]:
        """The multiplier at each size, by the size's name. Those with too wide an interval are left out."""
        if not (scaling := self.scaling):
            return {}
        found = {size.name: scaling.multiplier_of_size(index) for index, size in enumerate(self.sizes)}
        return {name: multiplier for name, multiplier in found.items() if is_telling(multiplier)}

    @property
    def is_gain(self) -> bool:
        return self.scaling is not None and self.scaling.multiplier().low > 1

    @property
    def is_loss(self) -> bool:
        return self.scaling is not None and self.scaling.multiplier().high < 1

    @property
    def with_size(self) -> str:
        if self.scaling is None or len(self.rungs) < FEWEST_SIZES:
            return UNCLEAR
        growth = self.scaling.growth()
        return _direction(growth.low - 1, growth.high - 1, HOLDS_WITH_SIZE - 1)

    @cached_property
    def along_a_run(self) -> str:
        """Compare the gain in loss at the end with that at half the tokens, over all sizes and seeds."""
        changes, gains = [], []
        for contrast in (self.results[size.name].contrast for size in self.sizes):
            half, end = contrast.loss_difference(contrast.tokens / 2), contrast.loss_difference()
            if half and end:
                changes += [half.by_seed[seed] - gap for seed, gap in end.by_seed.items()]
                gains.append(abs(end.mean))
        if not changes:
            return UNCLEAR
        tolerance = HOLDS_ALONG_A_RUN * sum(gains) / len(gains)
        return _direction(*Paired.of(dict(enumerate(changes))).bounds, tolerance)


def trends_of(sizes: Sequence[Size], target: Target) -> list[Trend]:
    names = dict.fromkeys(result.arm.name for size in sizes for result in size.results)
    return [Trend(name, sizes, target) for name in names]


def is_telling(multiplier: Interval) -> bool:
    """Return whether an interval is narrow enough to be worth showing."""
    return multiplier.is_bounded and multiplier.high <= WIDEST_INTERVAL * multiplier.low


def _rung(size: Size, result: Judged) -> Rung:
    contrast = result.contrast
    losses, gaps = contrast.mean_loss(contrast.baseline), contrast.loss_difference()
    assert losses and gaps
    ratio = result.cost.ratio or max(result.cost.least, 1)
    return Rung(size.flops_per_token * contrast.tokens, losses.by_seed, gaps.by_seed, ratio)


def _direction(low: float, high: float, tolerance: float) -> str:
    if -tolerance < low and high < tolerance:
        return HOLDS
    return GROWS if low > 0 else SHRINKS if high < 0 else UNCLEAR
