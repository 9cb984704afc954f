"""Compare one arm with its baseline, seed by seed and at equal tokens. Other arms do not affect it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from scipy.stats import t as student

from ...analysis.evaluation.results import CONFIDENCE, MEAN, Evaluation
from ...run_record import TRAINING_LOSS, Curve
from ..runs import Run
from .arms import Arm
from .rates import RateChoice

SAME_LENGTH = 0.99
"""A run with this share of another run's tokens counts as equally long. Batch sizes seldom add up equally."""


@cache
def quantile(seeds: int) -> float:
    """Return the factor on a standard error that gives half of Student's interval."""
    return float(student.ppf((1 + CONFIDENCE) / 2, seeds - 1))


@dataclass(frozen=True)
class Paired:
    """A mean over seeds. `margin` is half of Student's confidence interval; one seed gives none."""

    mean: float
    margin: float | None
    by_seed: dict[int, float]

    @classmethod
    def of(cls, by_seed: dict[int, float], cross_validated: bool = False) -> "Paired":
        """Return the mean over the seeds, with its margin.

        With `cross_validated`, each seed's rate was selected on the other seeds, so the seeds agree more than
        independent seeds would. Their variance then gets the correction of Nadeau and Bengio (2003).
        """
        values = list(by_seed.values())
        mean, margin = sum(values) / len(values), None
        if len(values) > 1 and all(map(math.isfinite, values)):
            spread = math.sqrt(sum((x - mean) ** 2 for x in values) / (len(values) - 1))
            share = 1 / len(values) + cross_validated / (len(values) - 1)
            margin = quantile(len(values)) * spread * math.sqrt(share)
        return cls(mean, margin, by_seed)

    @classmethod
    def if_complete(
        cls, by_seed: Mapping[int, float | None], cross_validated: bool = False
    ) -> "Paired | None":
        known = {seed: value for seed, value in by_seed.items() if value is not None}
        return cls.of(known, cross_validated) if known and len(known) == len(by_seed) else None

    @property
    def side(self) -> int:
        """-1 or 1 if the whole interval is below or above zero, and otherwise 0."""
        is_clear = self.margin is not None and abs(self.mean) > self.margin
        return int(math.copysign(1, self.mean)) if is_clear else 0

    @property
    def bounds(self) -> tuple[float, float]:
        """The ends of the interval, which are infinite for one seed."""
        margin = math.inf if self.margin is None else self.margin
        return self.mean - margin, self.mean + margin

    def plus(self, amount: float) -> "Paired":
        return Paired(self.mean + amount, self.margin, {seed: x + amount for seed, x in self.by_seed.items()})


class Contrast:
    """An arm and its baseline. An arm without a baseline is used as its own baseline."""

    def __init__(self, arm: Arm) -> None:
        self.arm, self.baseline = arm, arm.baseline or arm
        self.sides = (self.arm, self.baseline)
        self.runs = list(dict.fromkeys([*self.baseline.runs, *arm.runs]))
        self.validation_tags = sorted(_shared_tags(self.sides))
        self.tag = self.validation_tags[0] if self.validation_tags else TRAINING_LOSS
        self.loss_name = "validation loss" if self.validation_tags else "training loss"
        self.points = {
            run: (run.tokens_at(list(curve)), np.array(list(curve.values())))
            for run in self.runs
            if (curve := _without_passing_nans(run.curves.get(self.tag, {})))
        }
        """Each run's tokens and losses."""
        self.is_final = all(
            any(x.is_finished and not x.has_diverged for x in side.runs) for side in self.sides
        )
        self.tokens = self._horizon()
        """The number of tokens at which the runs are compared: the horizon."""
        self.is_sweep = arm.is_sweep or self.baseline.is_sweep
        self.choices = {side: RateChoice(side, self.loss) for side in self.sides}
        self.chosen = {side: choice.chosen() for side, choice in self.choices.items()}
        self.pairs = self.paired(self.chosen[arm], self.chosen[self.baseline])
        self.compared = {
            side: {seed: run for seed, run in runs.items() if seed in self.pairs} or runs
            for side, runs in self.chosen.items()
        }
        """The chosen runs that have a partner, so that every mean is over the same seeds."""

    def reach(self, run: Run) -> float:
        """Count the tokens at a run's last loss."""
        return float(self.points[run][0][-1]) if run in self.points else 0

    def _horizon(self) -> float:
        """Return the end of the shorter arm. One run that fell short must not move it for the others."""
        ends = []
        for side in self.sides:
            sound = [x for x in side.runs if not x.has_diverged and x in self.points]
            reaches = [self.reach(run) for run in sound or side.runs if run in self.points]
            if reaches:
                ends.append(max(reaches) if self.is_final else min(reaches))
        return min(ends, default=0)

    def loss(self, run: Run, tokens: float | None = None) -> float | None:
        """Return the loss at the horizon or at `tokens`, interpolated, if the run has losses around there."""
        tokens = self.tokens if tokens is None else tokens
        if run not in self.points or not self.points[run][0][0] <= tokens <= self.reach(run):
            return None
        return float(np.interp(tokens, *self.points[run]))

    def paired(self, own: Mapping[int, Run], base: Mapping[int, Run]) -> dict[int, tuple[Run, Run]]:
        shared = sorted(own.keys() & base.keys()) if self.arm.baseline else []
        return {seed: (own[seed], base[seed]) for seed in shared}

    def mean_loss(self, side: Arm, tokens: float | None = None) -> Paired | None:
        return Paired.if_complete({seed: self.loss(run, tokens) for seed, run in self.compared[side].items()})

    def loss_difference(
        self, tokens: float | None = None, pairs: Mapping[int, tuple[Run, Run]] | None = None
    ) -> Paired | None:
        return self.over_pairs(lambda *runs: _minus(*(self.loss(x, tokens) for x in runs)), pairs)

    def over_pairs(
        self, measure: Callable[[Run, Run], float | None], pairs: Mapping[int, tuple[Run, Run]] | None = None
    ) -> Paired | None:
        """Average a measure over the pairs, if every pair has it. Using only some would bias the result."""
        pairs = self.pairs if pairs is None else pairs
        return Paired.if_complete({seed: measure(*pair) for seed, pair in pairs.items()}, self.is_sweep)

    def steps(self, side: Arm) -> dict[int, float]:
        """Return step -> tokens, wherever all of a side's compared runs have a loss up to the horizon."""
        runs = list(self.compared[side].values())
        shared = sorted(set.intersection(*(set(run.curves[self.tag]) for run in runs))) if runs else []
        counts = zip(shared, runs[0].tokens_at(shared).tolist(), strict=True) if shared else ()
        return {step: tokens for step, tokens in counts if tokens <= self.tokens}

    def step(self, side: Arm) -> int | None:
        """Return the step of the horizon."""
        return next((round(run.step_at(self.tokens)) for run in self.chosen[side].values()), None)

    def tokens_to_match(self) -> Paired | None:
        """Return the share of the baseline's tokens that the arm needs to reach the baseline's last loss."""

        def share(run: Run, base: Run) -> float | None:
            own, baseline = (self._tokens_to_reach(x, self.loss(base) or math.nan) for x in (run, base))
            return own / baseline if own and baseline else None

        return self.over_pairs(share)

    @property
    def matches_before_validation(self) -> bool:
        """Whether a run had already reached the baseline's last loss at its first validation.

        `tokens_to_match` is then only an upper bound.
        """
        pairs = self.pairs.values()
        return any(self.points[run][1][0] <= (self.loss(base) or math.nan) for run, base in pairs)

    def _tokens_to_reach(self, run: Run, target: float) -> float | None:
        points = [(x, loss) for x, loss in zip(*self.points[run], strict=True) if x < self.tokens]
        points.append((self.tokens, self.loss(run)))
        if points[0][1] <= target:
            return float(points[0][0])
        for (before, higher), (after, lower) in pairwise(points):
            if lower <= target:
                return float(before + (after - before) * (higher - target) / (higher - lower))
        return None

    def jump(self) -> tuple[float, float] | None:
        """For an edit added to a trained model, return the largest loss gap and the share of it recovered."""
        entered = self.pairs and all(run.start or run.first_losses for run, _ in self.pairs.values())
        if not entered or self.arm.edit == self.baseline.edit or not (last := self.loss_difference()):
            return None

        def at_first(run: Run, base: Run) -> float | None:
            before = base.first_losses.get(self.tag) if base.start == run.start else None
            return _minus(run.first_losses.get(self.tag), before or self.loss(base, run.start_tokens))

        gaps = [self.over_pairs(at_first), *map(self.loss_difference, self.steps(self.arm).values())]
        peak = max((gap.mean for gap in gaps if gap), default=0)
        return (peak, 1 - last.mean / peak) if peak > 0 else None

    @cached_property
    def zero_shot_names(self) -> list[str]:
        """The tasks and averages that mean the same in every chosen run that has scores."""
        scored = [run.zero_shot for runs in self.compared.values() for run in runs.values() if run.zero_shot]
        if not scored:
            return []

        def meaning(evaluation: Evaluation, name: str) -> object:
            scores = evaluation.rows[0].scores
            tasks = evaluation.averages.get(name, [name])
            return {task: task in scores and (scores[task].metric, scores[task].prompts) for task in tasks}

        return [n for n in scored[0].names if all(meaning(e, n) == meaning(scored[0], n) for e in scored)]

    def zero_shot(self, side: Arm, name: str = MEAN) -> Paired | None:
        return Paired.if_complete({seed: self._score(run, name) for seed, run in self.compared[side].items()})

    def zero_shot_difference(self, name: str = MEAN) -> Paired | None:
        return self.over_pairs(lambda run, base: _minus(self._score(run, name), self._score(base, name)))

    def zero_shot_example_margin(self, name: str = MEAN) -> float | None:
        """Return the margin of the difference due to the choice of examples. More seeds do not narrow it.

        It takes the mean of the seeds' margins, which is at least the margin of their mean.
        """

        def margin(run: Run, base: Run) -> float | None:
            if not (run.zero_shot and base.zero_shot and name in self.zero_shot_names):
                return None
            return run.zero_shot.difference(run.zero_shot.rows[0], name, base.zero_shot.rows[0]).margin

        margins = self.over_pairs(margin)
        return None if margins is None else margins.mean

    def _score(self, run: Run, name: str) -> float | None:
        if run.zero_shot is None or name not in self.zero_shot_names:
            return None
        return run.zero_shot.score(run.zero_shot.rows[0], name).value


def _without_passing_nans(curve: Curve) -> Curve:
    """Drop the NaNs from which the run recovered. A NaN at the end stays, since it is the run's result."""
    last = max(curve, default=0)
    return {step: x for step, x in curve.items() if math.isfinite(x) or step == last}


def _shared_tags(sides: Iterable[Arm]) -> set[str]:
    """Return the validation tags that the runs share. Ignore a run that crashed before it validated."""
    by_side = [[run.validation_tags for run in side.runs if run.validation_tags] for side in sides]
    trained = [
        tags for tags, side in zip(by_side, sides, strict=True) if any(x.has_trained for x in side.runs)
    ]
    return set.intersection(*(x for tags in trained for x in tags)) if trained and all(trained) else set()


def _minus(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second
