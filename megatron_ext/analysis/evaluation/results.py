"""Hold an evaluation's scores, compute their paired differences, and save and load them."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import DirgeoError
from ...files import staged_file
from ...formats import EVALUATION
from ...geometry.edit import Edit

MEAN = "mean"


CONFIDENCE = 0.95
"""The confidence level of every interval, in every table and figure."""


def margin_of(stderr: float) -> float:
    """Return the half-width of the confidence interval, for a standard error over many examples."""
    return statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * stderr


@dataclass(frozen=True)
class Estimate:
    value: float
    stderr: float | None
    """The standard error over the choice of examples, or None if it cannot be estimated."""
    interval: tuple[float, float] | None = None
    """The confidence interval. For a fraction it stays within what is possible, and is never one point."""

    @classmethod
    def normal(cls, value: float, stderr: float | None) -> "Estimate":
        interval = None if stderr is None else (value - margin_of(stderr), value + margin_of(stderr))
        return cls(value, stderr, interval)

    @classmethod
    def bounded(
        cls, value: float, stderr: float | None, examples: Sequence[float], extremes: Sequence[float]
    ) -> "Estimate":
        """Compute the interval as if `extremes` were examples too, so that it is never a single point.

        For right and wrong answers, this is Agresti and Coull's interval, and Bonett and Price's for pairs.
        """
        padded = [*examples, *extremes]
        centre = statistics.fmean(padded)
        margin = margin_of(math.dist(padded, [centre] * len(padded)) / len(padded))
        low, high = min(value, centre - margin), max(value, centre + margin)
        return cls(value, stderr, (max(low, min(extremes)), min(high, max(extremes))))

    @property
    def margin(self) -> float | None:
        """The distance from the value to the farther end of its interval."""
        return self.interval and max(abs(end - self.value) for end in self.interval)


@dataclass(frozen=True)
class Score:
    """One model on one task."""

    metric: str
    value: float
    stderr: float | None
    shots: int
    count: int
    prompts: str
    """A digest of the prompts and targets. Two scores are paired only if their digests are equal."""
    all_metrics: dict[str, float]
    examples: list[float] | None
    """Each example's score, where `value` is their mean."""

    @property
    def is_fraction(self) -> bool:
        """Whether it is an accuracy or the like, which can be averaged with others."""
        return self.examples is not None and all(0 <= x <= 1 for x in self.examples)

    @property
    def estimate(self) -> Estimate:
        if not (self.examples and self.is_fraction):
            return Estimate.normal(self.value, self.stderr)
        estimate = Estimate.bounded(self.value, self.stderr, self.examples, (0.0, 0.0, 1.0, 1.0))
        # Where all examples agree, their standard error is 0, which would claim certainty.
        return estimate if self.stderr else replace(estimate, stderr=(estimate.margin or 0) / margin_of(1))

    def minus(self, other: "Score") -> Estimate:
        """Subtract `other`. The standard error and the interval come from the per-example differences."""
        value, paired = self.value - other.value, self.prompts == other.prompts and self.count > 1
        if not (paired and self.examples and other.examples):
            return Estimate(value, None)
        differences = [a - b for a, b in zip(self.examples, other.examples, strict=True)]
        stderr = statistics.stdev(differences) / math.sqrt(self.count)
        if self.is_fraction and other.is_fraction:
            return Estimate.bounded(value, stderr, differences, (-1.0, 1.0))
        return Estimate.normal(value, stderr)


@dataclass(frozen=True)
class Row:
    """One model under one edit: its own, or one applied for the evaluation."""

    model: str
    edit: Edit
    dtype: str
    scores: dict[str, Score]
    step: int | None = None
    """If the model is a run's checkpoint, `step` and `tokens` give its progress, and `run_id` its run."""
    tokens: int | None = None
    run_id: str | None = None
    exported_step: int | None = None
    """The training step, if the model is a folder that `dirgeo export` wrote."""
    context: int | None = None
    """The most tokens that the model read at once."""
    model_digest: str | None = None
    """This and `tasks_digest` identify what was scored: see `digests`. Older results have neither."""
    tasks_digest: str | None = None


_OPTIONAL = ("step", "tokens", "run_id", "exported_step", "context", "model_digest", "tasks_digest")


@dataclass(frozen=True)
class Evaluation:
    """The scores of several models on the same examples."""

    rows: list[Row]
    averages: dict[str, dict[str, float]]
    """Each task's weight in a group of the harness, and in `"mean"`. Only fractions are averaged."""
    settings: dict[str, Any]

    @property
    def names(self) -> list[str]:
        """The tasks, then the averages."""
        return [*self.rows[0].scores, *self.averages]

    def score(self, row: Row, name: str = MEAN) -> Estimate:
        return self._combine(name, {task: row.scores[task].estimate for task in self._weights(name)})

    def difference(self, row: Row, name: str = MEAN, baseline: Row | None = None) -> Estimate:
        """Subtract `baseline`, by default the first row, from `row`, example by example."""
        base = (baseline or self.rows[0]).scores
        return self._combine(name, {task: row.scores[task].minus(base[task]) for task in self._weights(name)})

    def baseline_of(self, row: Row) -> Row | None:
        """Return the first row as the baseline. For a checkpoint, use the first run at the same step."""
        first = (x for x in self.rows if (x.model, x.step) == (self.rows[0].model, row.step))
        return None if (baseline := next(first, None)) is row else baseline

    def to_dict(self) -> dict[str, Any]:
        """The stored form. A row's `summary` is there for readers, and follows from its `scores`."""
        rows = [
            {
                "model": row.model,
                "edit": row.edit.to_dict(),
                "dtype": row.dtype,
                **{key: value for key in _OPTIONAL if (value := getattr(row, key)) is not None},
                "summary": {name: self._summary(row, name) for name in self.names},
                "scores": {task: asdict(score) for task, score in row.scores.items()},
            }
            for row in self.rows
        ]
        return EVALUATION.stamp({"settings": self.settings, "averages": self.averages, "rows": rows})

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        with staged_file(Path(path), overwrite) as draft:
            draft.write_text(json.dumps(self.to_dict()) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> "Evaluation":
        try:
            stored = EVALUATION.upgrade(json.loads(Path(path).read_bytes()), path)
            return cls([_read_row(row) for row in stored["rows"]], stored["averages"], stored["settings"])
        except DirgeoError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DirgeoError(f"{path} is not a result of `dirgeo eval`, or it is damaged.") from None

    def _weights(self, name: str) -> dict[str, float]:
        return self.averages.get(name, {name: 1.0})

    def _combine(self, name: str, by_task: Mapping[str, Estimate]) -> Estimate:
        terms = [(weight, by_task[task]) for task, weight in self._weights(name).items()]
        if len(terms) == 1:
            return terms[0][1]
        errors = [weight * term.stderr for weight, term in terms if term.stderr is not None]
        value = math.fsum(weight * term.value for weight, term in terms)
        if len(errors) < len(terms):
            return Estimate(value, None)
        # The tasks are independent, so their distances to each end add in squares.
        below, above = (
            math.hypot(*(weight * (x.interval[end] - x.value) for weight, x in terms if x.interval))
            for end in (0, 1)
        )
        return Estimate(value, math.hypot(*errors), (value - below, value + above))

    def _summary(self, row: Row, name: str) -> dict[str, Any]:
        baseline = self.baseline_of(row)
        difference = None if baseline is None else asdict(self.difference(row, name, baseline))
        return {**asdict(self.score(row, name)), "difference": difference}


def _read_row(stored: Mapping[str, Any]) -> Row:
    scores = {task: Score(**score) for task, score in stored["scores"].items()}
    optional = {key: stored.get(key) for key in _OPTIONAL}
    return Row(stored["model"], Edit.from_dict(stored["edit"]), stored["dtype"], scores, **optional)
