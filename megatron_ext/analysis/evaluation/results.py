"""Hold an evaluation's scores, compute their paired differences, and save and load them."""

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...errors import DirgeoError
from ...files import staged
from ...formats import EVALUATION
from ...geometry.edit import Edit

MEAN = "mean"


CONFIDENCE = 0.95
"""Of the interval that ± stands for, in every table and figure."""


def margin_of(stderr: float) -> float:
    """Return half of the confidence interval that a standard error over many examples gives."""
    return statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * stderr


@dataclass(frozen=True)
class Estimate:
    value: float
    stderr: float | None
    """Over the choice of examples; None where there is no way to tell."""


@dataclass(frozen=True)
class Score:
    """One model on one task."""

    metric: str
    value: float
    stderr: float | None
    shots: int
    count: int
    prompts: str
    """A digest of the prompts and targets. Scores pair only where it is the same."""
    all_metrics: dict[str, float]
    examples: list[float] | None
    """Each example's score, where `value` is their mean."""

    @property
    def is_fraction(self) -> bool:
        """Whether it is an accuracy or the like, which can be averaged with others."""
        return self.examples is not None and all(0 <= x <= 1 for x in self.examples)

    def minus(self, other: "Score") -> Estimate:
        """With the standard error of the differences example by example."""
        paired = self.prompts == other.prompts and self.count > 1
        if not (paired and self.examples and other.examples):
            return Estimate(self.value - other.value, None)
        differences = [a - b for a, b in zip(self.examples, other.examples, strict=True)]
        return Estimate(self.value - other.value, statistics.stdev(differences) / math.sqrt(self.count))


@dataclass(frozen=True)
class Row:
    """One model under one edit: its own, or one applied for the evaluation."""

    model: str
    edit: Edit
    dtype: str
    scores: dict[str, Score]
    step: int | None = None
    """With `tokens`, how far a run had come, if the model is one of its checkpoints."""
    tokens: int | None = None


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
        return self._combine(name, {task: Estimate(s.value, s.stderr) for task, s in row.scores.items()})

    def difference(self, row: Row, name: str = MEAN, baseline: Row | None = None) -> Estimate:
        """Subtract `baseline`, by default the first row, from `row`, example by example."""
        base = (baseline or self.rows[0]).scores
        return self._combine(name, {task: row.scores[task].minus(base[task]) for task in self._weights(name)})

    def baseline_of(self, row: Row) -> Row | None:
        """Return the row to compare with: the first, or for a checkpoint the first run's at that step."""
        first = (x for x in self.rows if (x.model, x.step) == (self.rows[0].model, row.step))
        return None if (baseline := next(first, None)) is row else baseline

    def to_dict(self) -> dict[str, Any]:
        """The stored form. A row's `summary` is there for readers, and follows from its `scores`."""
        rows = [
            {
                "model": row.model,
                "edit": row.edit.to_dict(),
                "dtype": row.dtype,
                **({} if row.step is None else {"step": row.step, "tokens": row.tokens}),
                "summary": {name: self._summary(row, name) for name in self.names},
                "scores": {task: asdict(score) for task, score in row.scores.items()},
            }
            for row in self.rows
        ]
        return EVALUATION.stamp({"settings": self.settings, "averages": self.averages, "rows": rows})

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        with staged(Path(path), overwrite) as draft:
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
        errors = [weight * term.stderr for weight, term in terms if term.stderr is not None]
        value = math.fsum(weight * term.value for weight, term in terms)
        return Estimate(value, math.hypot(*errors) if len(errors) == len(terms) else None)

    def _summary(self, row: Row, name: str) -> dict[str, Any]:
        baseline = self.baseline_of(row)
        difference = None if baseline is None else asdict(self.difference(row, name, baseline))
        return {**asdict(self.score(row, name)), "difference": difference}


def _read_row(stored: Mapping[str, Any]) -> Row:
    scores = {task: Score(**score) for task, score in stored["scores"].items()}
    return Row(
        stored["model"],
        Edit.from_dict(stored["edit"]),
        stored["dtype"],
        scores,
        stored.get("step"),
        stored.get("tokens"),
    )
