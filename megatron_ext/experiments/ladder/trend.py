"""Find the sizes among a study's runs, and say for each arm whether its gain will last."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...errors import DirgeoError
from ..comparison.accounting import Account, listing
from ..comparison.arms import differing, of_data
from ..comparison.paired import Paired
from ..comparison.study import ArmResult, Study
from ..runs import Run
from .scaling import Interval, Rung, Scaling

NARROWEST_SPAN = 3
"""The largest size needs this multiple of the smallest's compute, for a trend to show."""
FURTHEST_REACH = 100
"""No forecast is given beyond this multiple of the largest size's compute."""
WIDEST_INTERVAL = 4
"""Nor one whose ends are further apart than this factor."""
HOLDS_WITH_SIZE, HOLDS_ALONG_A_RUN = 1.15, 0.33
"""A gain holds if ten times the compute moves its multiplier by less than this factor, or the second half of
a run moves it by less than this share."""
GROWS, HOLDS, SHRINKS, UNCLEAR = "grows", "holds", "shrinks", "cannot tell"
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


@dataclass(frozen=True)
class Target:
    """The run to forecast: its FLOPs, or a multiple of the largest size's."""

    amount: float = 10
    is_multiple: bool = True

    @classmethod
    def parse(cls, text: str) -> "Target":
        number = r"(\d+\.?\d*(?:E\+?\d\d?)?)([KMBT]?)"
        if found := re.fullmatch(rf"{number}(?:(X)|:{number})?", text.upper()):
            amount = float(found[1]) * _UNITS[found[2]]
            amount *= 6 * float(found[4]) * _UNITS[found[5]] if found[4] else 1
            if amount > (0 if found[3] else 1e12):  # 7B alone is no number of FLOPs
                return cls(amount, bool(found[3]))
        raise DirgeoError(
            f"--target {text} is not PARAMETERS:TOKENS such as 7B:140B, FLOPs such as 6e21, or a multiple of "
            "the largest size's compute such as 10x."
        )


@dataclass(frozen=True)
class Size:
    name: str
    baseline: ArmResult
    results: list[ArmResult]
    """The other arms."""
    flops_per_token: float

    @property
    def compute(self) -> float:
        return self.flops_per_token * self.baseline.contrast.tokens


def sizes_of(study: Study) -> list[Size]:
    """Return the sizes, the smallest first, or none if the baselines are no ladder of one kind of data."""
    baselines = [result for result in study.results if not result.arm.baseline]
    examples = [result.arm.example for result in baselines if result.arm.example.has_trained]
    if len(baselines) < 2 or any(of_data(differing(examples[0], other)) for other in examples[1:]):
        return []
    is_recorded = all(run.flops_per_token for run in examples)  # one measure for all of them
    sizes = [
        Size(
            base.arm.size or base.arm.label,
            base,
            [result for result in study.results if result.arm.baseline is base.arm],
            (base.arm.example.flops_per_token or 0) if is_recorded else _estimated_flops(base.arm.example),
        )
        for base in baselines
    ]
    if not all(size.compute for size in sizes if size.baseline.runs):
        return []
    return sorted(sizes, key=lambda size: size.compute or math.inf)


def _estimated_flops(run: Run) -> float:
    """Count a token's forward and backward FLOPs in a dense model, for a run that kept no record."""

    def number(name: str, default: float = 0) -> float:
        return float(text) if (text := run.settings.get(name, "")).isdecimal() else default

    width = number("hidden_size")
    mlp = number("ffn_hidden_size", 4 * width) * (3 if run.settings.get("swiglu") == "True" else 2)
    layer = 4 * width + mlp + number("seq_length")
    return 6 * width * (number("num_layers") * layer + number("padded_vocab_size"))


class Trend:
    """One arm over the sizes. It uses only those at which the comparison is fair."""

    def __init__(self, name: str, sizes: Sequence[Size], target: Target) -> None:
        self.name = name
        self.results = {size.name: x for size in sizes for x in size.results if x.arm.name == name}
        self.sizes = [
            x for x in sizes if (own := self.results.get(x.name)) and own.verdict and own.verdict.is_fair
        ]
        self.left_out = [size.name for size in sizes if size not in self.sizes]
        self.rungs = [_rung(size, self.results[size.name]) for size in self.sizes]
        self.untimed = [x.name for x in self.sizes if (cost := self.results[x.name].cost) and not cost.ratio]
        if self.untimed:  # a cost that noise put on one size alone would tilt the trend
            highest = max(rung.time_ratio for rung in self.rungs)
            self.rungs = [rung._replace(time_ratio=highest) for rung in self.rungs]
        largest = max(size.compute for size in sizes)
        self.target = target.amount * largest if target.is_multiple else target.amount

    @cached_property
    def obstacle(self) -> str | None:
        """Why there is no multiplier."""
        if len(self.rungs) < 2 or self.rungs[-1].compute < 1.2 * self.rungs[0].compute:
            return "it needs results at two sizes of different compute"
        if all(len(rung.gaps) < 2 for rung in self.rungs):
            return "with one seed, a real difference cannot be told from luck"
        if not self._scaling.multiplier().is_bounded:
            return "the baseline's loss does not fall clearly enough with size to put a price on the gain"
        return None

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling(self.rungs)

    @property
    def scaling(self) -> Scaling | None:
        return None if self.obstacle else self._scaling

    @cached_property
    def no_forecast(self) -> str | None:
        """Why the ladder cannot support one."""
        if self.obstacle:
            return self.obstacle
        smallest, largest = self.rungs[0].compute, self.rungs[-1].compute
        if len(self.rungs) < 3:
            return "it needs three sizes"
        if largest < NARROWEST_SPAN * smallest:
            return (
                f"its largest size has only {largest / smallest:.1f} times the compute of its smallest, "
                f"and needs {NARROWEST_SPAN}"
            )
        if not smallest <= self.target <= FURTHEST_REACH * largest:
            reach = f"{FURTHEST_REACH * largest:.1e} FLOPs, which is {FURTHEST_REACH} times its largest size"
            return f"it reaches only from {smallest:.1e} to {reach}"
        found = self._scaling.forecast(self.target)[0]
        if not found.is_bounded or found.high > WIDEST_INTERVAL * found.low:
            return "the interval would be too wide to mean anything. Add seeds, or a larger size"
        return None

    @property
    def forecast(self) -> tuple[Interval, Interval] | None:
        return None if self.no_forecast else self._scaling.forecast(self.target)

    @property
    def is_gain(self) -> bool:
        return self.scaling is not None and self.scaling.multiplier().low > 1

    @property
    def with_size(self) -> str:
        if self.scaling is None or len(self.rungs) < 3:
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
        change = Paired.of(dict(enumerate(changes))) if changes else None
        if change is None or change.margin is None:
            return UNCLEAR
        tolerance = HOLDS_ALONG_A_RUN * sum(gains) / len(gains)
        return _direction(change.mean - change.margin, change.mean + change.margin, tolerance)

    def sentence(self) -> str:
        return " ".join([*self._findings(), *self._reservations()])

    def _findings(self) -> Iterator[str]:
        if self.scaling is None:
            yield f"The ladder gives {self.name} no compute multiplier and no forecast: {self.obstacle}."
            return
        found = self.scaling.multiplier()
        meaning = "a gain" if self.is_gain else "a loss" if found.high < 1 else "no clear gain"
        yield (
            f"To match {self.name}, the baseline needs {shown(found)} times its compute on average over the "
            f"sizes, which is {meaning}."
        )
        for where, word in (("with size", self.with_size), ("in the second half of a run", self.along_a_run)):
            yield (
                f"We cannot tell how that changes {where}."
                if word == UNCLEAR
                else f"Its advantage {word} {where}."
            )
        if self.forecast:
            multiplier, change = self.forecast
            yield (
                f"If the trend goes on to {self.target:.1e} FLOPs, "
                f"the multiplier there is {shown(multiplier)}, "
                f"and the loss changes by {shown(change, '+.3f')} at equal cost."
            )
        else:
            yield f"The ladder cannot support a forecast for {self.target:.1e} FLOPs: {self.no_forecast}."

    def _reservations(self) -> Iterator[str]:
        if self.left_out:
            yield f"It leaves out {listing(self.left_out)}, where the comparison is not finished or not fair."
        if self.untimed:
            yield (
                f"The step times at {listing(self.untimed)} are unusable, so every size is charged the most "
                f"that any showed, {self.rungs[0].time_ratio - 1:+.1%}. Pass the true cost as --overhead."
            )
        broken = [run.folder.name for x in self.results.values() for run in Account(x.contrast).faults()]
        if broken:
            yield f"These runs are not whole: {listing(broken)}."


def trends_of(sizes: Sequence[Size], target: Target) -> list[Trend]:
    names = dict.fromkeys(result.arm.name for size in sizes for result in size.results)
    return [Trend(name, sizes, target) for name in names]


def _rung(size: Size, result: ArmResult) -> Rung:
    contrast = result.contrast
    losses, gaps = contrast.mean_loss(contrast.baseline), contrast.loss_difference()
    assert losses and gaps and result.cost
    ratio = result.cost.ratio or max(result.cost.least, 1)
    return Rung(size.flops_per_token * contrast.tokens, losses.by_seed, gaps.by_seed, ratio)


def _direction(low: float, high: float, tolerance: float) -> str:
    if -tolerance < low and high < tolerance:
        return HOLDS
    return GROWS if low > 0 else SHRINKS if high < 0 else UNCLEAR


def shown(interval: Interval, style: str = ".2f") -> str:
    return f"{interval.value:{style}} ({interval.low:{style}} to {interval.high:{style}})"
