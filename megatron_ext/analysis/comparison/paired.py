"""Compute each edit's difference from the baseline, seed by seed."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.stats import t as student

from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ..curves import TRAINING_LOSS, Curve
from ..evaluation.results import MEAN, Evaluation
from .runs import STEP_TIME, Run

CONFIDENCE = 0.95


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
        """`cross_validated` seeds chose each other's rates, and so agree more than independent ones would.

        Their variance takes the correction of Nadeau and Bengio (2003).
        """
        values = list(by_seed.values())
        mean, margin = sum(values) / len(values), None
        if len(values) > 1 and all(map(math.isfinite, values)):
            spread = math.sqrt(sum((x - mean) ** 2 for x in values) / (len(values) - 1))
            share = 1 / len(values) + cross_validated / (len(values) - 1)
            margin = quantile(len(values)) * spread * math.sqrt(share)
        return cls(mean, margin, by_seed)


@dataclass(frozen=True)
class Arm:
    """The runs that share an edit."""

    edit: Edit
    label: str
    runs: dict[int, Run]


class Comparison:
    def __init__(self, runs: Sequence[Run], cross_validated: bool = False) -> None:
        self.runs, self.cross_validated = runs, cross_validated
        self.arms = _arms(runs)
        self.baseline = self.arms[0]
        self.validation_tags = sorted(set.intersection(*(run.validation_tags for run in runs)))
        self.loss_tag = self.validation_tags[0] if self.validation_tags else TRAINING_LOSS
        self.loss_name = "validation loss" if self.validation_tags else "training loss"
        self.steps = sorted(set.intersection(*(set(run.curves[self.loss_tag]) for run in runs)))
        if not self.steps:
            raise DirgeoError(
                f"The runs share no step with a {self.loss_name}. Give them one --eval-interval."
            )
        self.step = self.steps[-1]
        """The last step that every run has reached. All are compared there."""

    def loss(self, arm: Arm, step: int | None = None) -> Paired:
        return Paired.of({seed: self._loss(run, step) for seed, run in arm.runs.items()})

    def loss_difference(self, arm: Arm, step: int | None = None) -> Paired | None:
        return self._pair(arm, lambda run, base: self._loss(run, step) - self._loss(base, step))

    def tokens_to_match(self, arm: Arm) -> Paired | None:
        """The tokens after which the loss is the baseline's last, as a share of the baseline's own.

        None unless every seed gets there: a mean over the lucky ones would flatter the edit.
        """

        def share(run: Run, base: Run) -> float | None:
            steps = [self._first_step_at(r, self._loss(base)) for r in (run, base)]
            if steps[0] is None or steps[1] is None:
                return None
            return run.tokens_at(steps[0]) / base.tokens_at(steps[1])

        return self._pair(arm, share)

    def step_time_ratio(self, arm: Arm) -> Paired | None:
        return self._pair(arm, _time_ratio)

    def equal_cost_difference(self, arm: Arm) -> Paired | None:
        """Subtract the losses when the faster run of a pair ends. The slower one is then steps behind."""

        def difference(run: Run, base: Run) -> float | None:
            if (ratio := _time_ratio(run, base)) is None:
                return None
            steps = [
                x.start + (self.step - x.start) * min(share, 1)
                for x, share in ((run, 1 / ratio), (base, ratio))
            ]
            if min(steps) < self.steps[0]:
                return None
            own, baseline = (
                np.interp(step, self.steps, [x.curves[self.loss_tag][at] for at in self.steps])
                for x, step in zip((run, base), steps, strict=True)
            )
            return float(own - baseline)

        return self._pair(arm, difference)

    def zero_shot_names(self) -> list[str]:
        """The tasks and averages that mean the same in every run that has scores."""
        scored = [run.zero_shot for run in self.runs if run.zero_shot]
        if not scored:
            return []

        def meaning(evaluation: Evaluation, name: str) -> object:
            scores = evaluation.rows[0].scores
            tasks = evaluation.averages.get(name, [name])
            return {task: task in scores and (scores[task].metric, scores[task].prompts) for task in tasks}

        return [n for n in scored[0].names if all(meaning(e, n) == meaning(scored[0], n) for e in scored)]

    def zero_shot(self, arm: Arm, name: str = MEAN) -> Paired | None:
        scores = {seed: self._score(run, name) for seed, run in arm.runs.items()}
        return _if_complete(scores)

    def zero_shot_difference(self, arm: Arm, name: str = MEAN) -> Paired | None:
        def difference(run: Run, base: Run) -> float | None:
            own, baseline = self._score(run, name), self._score(base, name)
            return None if own is None or baseline is None else own - baseline

        return self._pair(arm, difference)

    def zero_shot_example_margin(self, arm: Arm, name: str = MEAN) -> float | None:
        """Half the difference's interval over the choice of examples, which more seeds do not narrow.

        It takes the seeds' mean standard error, which is at least that of their mean.
        """

        def stderr(run: Run, base: Run) -> float | None:
            if not (run.zero_shot and base.zero_shot and name in self.zero_shot_names()):
                return None
            return run.zero_shot.difference(run.zero_shot.rows[0], name, base.zero_shot.rows[0]).stderr

        errors = self._pair(arm, stderr)
        return None if errors is None else statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * errors.mean

    def _score(self, run: Run, name: str) -> float | None:
        if run.zero_shot is None or name not in self.zero_shot_names():
            return None
        return run.zero_shot.score(run.zero_shot.rows[0], name).value

    def _loss(self, run: Run, step: int | None = None) -> float:
        return run.curves[self.loss_tag][self.step if step is None else step]

    def _first_step_at(self, run: Run, target: float) -> float | None:
        curve: Curve = run.curves[self.loss_tag]
        if curve[self.steps[0]] <= target:
            return self.steps[0]
        for before, after in pairwise(self.steps):
            if curve[after] <= target:
                return before + (after - before) * (curve[before] - target) / (curve[before] - curve[after])
        return None

    def _pair(self, arm: Arm, measure: Callable[[Run, Run], float | None]) -> Paired | None:
        if arm is self.baseline:
            return None
        base = self.baseline.runs
        by_seed = {seed: measure(run, base[seed]) for seed, run in arm.runs.items() if seed in base}
        return _if_complete(by_seed, self.cross_validated)


def _if_complete(by_seed: dict[int, float | None], cross_validated: bool = False) -> Paired | None:
    known = {seed: value for seed, value in by_seed.items() if value is not None}
    return Paired.of(known, cross_validated) if known and len(known) == len(by_seed) else None


def _time_ratio(run: Run, base: Run) -> float | None:
    """Divide the median step times, which saves and validation do not move."""
    if STEP_TIME not in run.curves or STEP_TIME not in base.curves:
        return None
    own, baseline = (statistics.median(x.curves[STEP_TIME].values()) for x in (run, base))
    return own / baseline


def label_of(run: Run) -> str:
    """Name the run's arm."""
    edit = (
        " + ".join(run.edit.sites) if run.edit.is_none or run.edit == Edit(run.edit.sites) else str(run.edit)
    )
    return f"{edit}, ramped over {run.ramp_steps}" if run.ramp_steps else edit


def _arms(runs: Sequence[Run]) -> list[Arm]:
    """Group the runs. The baseline comes first: `none` if it is there, and otherwise the first run's edit."""
    arms: dict[str, Arm] = {}
    for run in sorted(runs, key=lambda run: label_of(run) != NONE):
        label = label_of(run)
        arm = arms.setdefault(label, Arm(Edit(NONE) if run.edit.is_none else run.edit, label, {}))
        if (twin := arm.runs.setdefault(run.seed, run)) is not run:
            raise DirgeoError(f"{twin.folder} and {run.folder} have the same edit and seed. Leave one out.")
    return [Arm(arm.edit, arm.label, dict(sorted(arm.runs.items()))) for arm in arms.values()]
