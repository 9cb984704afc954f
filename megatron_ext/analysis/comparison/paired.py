"""Compute each edit's difference from the baseline, seed by seed."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from scipy.stats import t as student

from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ..curves import TRAINING_LOSS, VALIDATION_LOSS, Curve
from ..evaluation.results import MEAN, Evaluation
from .runs import Run

CONFIDENCE = 0.95
STEP_TIME = "iteration-time"


@dataclass(frozen=True)
class Paired:
    """A mean over seeds. `margin` is half of Student's confidence interval; one seed gives none."""

    mean: float
    margin: float | None
    by_seed: dict[int, float]

    @classmethod
    def of(cls, by_seed: dict[int, float]) -> "Paired":
        values = list(by_seed.values())
        margin = None
        if len(values) > 1 and all(map(math.isfinite, values)):
            quantile = float(student.ppf((1 + CONFIDENCE) / 2, len(values) - 1))
            margin = quantile * statistics.stdev(values) / math.sqrt(len(values))
        return cls(sum(values) / len(values), margin, by_seed)


@dataclass(frozen=True)
class Arm:
    """The runs that share an edit."""

    edit: Edit
    label: str
    runs: dict[int, Run]


class Comparison:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.arms = _arms(runs)
        self.baseline = self.arms[0]
        self.validation_tags = sorted(set.intersection(*map(_validation_tags, runs)))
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
        """Of the median step times, which saves and validation do not move."""

        def ratio(run: Run, base: Run) -> float | None:
            if STEP_TIME not in run.curves or STEP_TIME not in base.curves:
                return None
            own, baseline = (statistics.median(r.curves[STEP_TIME].values()) for r in (run, base))
            return own / baseline

        return self._pair(arm, ratio)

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
        return _if_complete(
            {seed: measure(run, base[seed]) for seed, run in arm.runs.items() if seed in base}
        )


def _validation_tags(run: Run) -> set[str]:
    """With --multiple-validation-sets, each set's name follows the usual tag."""
    tags = (tag for tag in run.curves if tag.startswith(VALIDATION_LOSS))
    return {tag for tag in tags if not tag.endswith((" vs samples", " ppl"))}


def _if_complete(by_seed: dict[int, float | None]) -> Paired | None:
    known = {seed: value for seed, value in by_seed.items() if value is not None}
    return Paired.of(known) if known and len(known) == len(by_seed) else None


def _arms(runs: Sequence[Run]) -> list[Arm]:
    """The baseline comes first: `none` if it is there, and otherwise the first run's edit."""
    groups: dict[Edit, dict[int, Run]] = {}
    for run in sorted(runs, key=lambda run: not run.edit.is_none):
        edit = Edit(NONE) if run.edit.is_none else run.edit
        if (twin := groups.setdefault(edit, {}).setdefault(run.seed, run)) is not run:
            raise DirgeoError(f"{twin.folder} and {run.folder} have the same edit and seed. Leave one out.")
    return [Arm(edit, _label(edit), dict(sorted(seeds.items()))) for edit, seeds in groups.items()]


def _label(edit: Edit) -> str:
    return " + ".join(edit.sites) if edit == Edit(edit.sites) else str(edit)
