"""Define `Run`: its edit, seed, settings, curves and scores, and how far it came."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.evaluation import Evaluation
from ..geometry.edit import Edit
from ..geometry.ramp import Ramp
from ..run_record import (
    TOKENS,
    TRAINING_LOSS,
    VALIDATION_LOSS,
    Curve,
    Ending,
)
from .folder import Entry
from .probes import ProbeResult

RISE = 1.1
"""A loss that ends above this multiple of its own best has diverged."""


@dataclass(frozen=True, eq=False)
class Run:
    """A run that has logged nothing has no settings, and a seed only if it was planned."""

    folder: Path
    edit: Edit
    """The one that it trains toward."""
    seed: int | None
    settings: dict[str, str] = field(default_factory=dict)
    """The arguments that can change a result, other than the edit and the seed."""
    curves: dict[str, Curve] = field(default_factory=dict)
    zero_shot: Evaluation | None = None
    ramp: Ramp | None = None
    start: int = 0
    """The step after which it branched from another run, or changed its edit."""
    start_tokens: float = 0
    last_step: int | None = None
    """The step at which it is meant to end."""
    first_losses: dict[str, float] = field(default_factory=dict)
    """Of the validation at `start`, if it began from trained weights."""
    ending: Ending | None = None
    cause: str = ""
    changes: list[str] = field(default_factory=list)
    """The settings that changed between two of its launches."""
    hardware: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    peak_memory: int | None = None
    flops_per_token: float | None = None
    probe: ProbeResult | None = None
    entry: Entry | None = None
    """What `dirgeo ab` planned for this folder."""
    is_planned_baseline: bool = False
    ignored: frozenset[str] = frozenset()
    """The settings that the user knows to make no difference."""

    @cached_property
    def rate(self) -> float:
        """The peak learning rate, or 0 if it is not known."""
        planned = self.entry and self.entry.rate
        return planned or float(self.settings.get("lr", "0").replace("None", "0"))

    @cached_property
    def validation_tags(self) -> set[str]:
        """With --multiple-validation-sets, each set's name follows the usual tag."""
        tags = (tag for tag in self.curves if tag.startswith(VALIDATION_LOSS))
        return {tag for tag in tags if not tag.endswith((" vs samples", " ppl"))}

    @property
    def has_trained(self) -> bool:
        return TRAINING_LOSS in self.curves

    @cached_property
    def step(self) -> int:
        """The last step that it has logged."""
        tags = {TRAINING_LOSS, *self.validation_tags} & self.curves.keys()
        return max((max(self.curves[tag]) for tag in tags), default=self.start)

    @cached_property
    def is_finished(self) -> bool:
        """Whether it has trained its last step and validated it. A log that names no last step counts."""
        if not self.has_trained or self.ending is Ending.FINISHED:
            return self.has_trained
        if any(self.step not in self.curves[tag] for tag in self.validation_tags):
            return False
        if self.settings.get("train_samples", "").isdecimal():
            planned = int(self.settings["train_samples"]) * int(self.settings["seq_length"])
            return self.tokens_at(self.step + 1) > planned and self._has_validated_if_asked
        return self.step >= (self.last_step or 0) and self._has_validated_if_asked

    @property
    def _has_validated_if_asked(self) -> bool:
        return bool(self.validation_tags) or self.settings.get("eval_iters", "0") == "0"

    @property
    def ramps_out(self) -> bool:
        """Whether it trains with an edit, and later takes it out."""
        return (
            self.ramp is not None and self.edit.is_none and (self.ramp.after > self.start or not self.start)
        )

    @property
    def settled(self) -> int:
        """The step after which the edit that it began with is fully in."""
        return self.ramp.after + self.ramp.steps if self.ramp and not self.ramps_out else self.start

    def _settled_losses(self, tag: str) -> list[float]:
        """A rise counts only once the edit is fully in, since a trained model's loss jumps as it enters."""
        return [x for step, x in self.curves.get(tag, {}).items() if step > self.settled and math.isfinite(x)]

    @cached_property
    def has_validation_risen(self) -> bool:
        return any(_has_risen(self._settled_losses(tag)) for tag in self.validation_tags)

    @cached_property
    def has_diverged(self) -> bool:
        curves = [self.curves[tag] for tag in {TRAINING_LOSS, *self.validation_tags} & self.curves.keys()]
        if self.ending is Ending.DIVERGED or any(not math.isfinite(curve[max(curve)]) for curve in curves):
            return True
        # By medians of twenty steps or more, since one batch says little.
        steps = self._settled_losses(TRAINING_LOSS)
        size = max(len(steps) // 10, 20)
        training = [statistics.median(x) for x in batched(steps[len(steps) % size :], size)]
        # While the training loss still falls, a rise in validation is overfitting.
        is_falling = len(training) > 1 and training[-1] < min(training[:-1])
        return _has_risen(training) or (self.has_validation_risen and not is_falling)

    @cached_property
    def _counted(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps and their tokens, carried on far beyond both ends at the batch size there."""
        counts = dict(sorted(({self.start: self.start_tokens} | self.curves[TOKENS]).items()))
        (before, less), (last, most) = list(counts.items())[-2:]
        beyond = 10**9
        counts = {0: 0.0} | counts | {last + beyond: most + beyond * (most - less) / (last - before)}
        return np.array(list(counts), float), np.array(list(counts.values()), float)

    def tokens_at(self, step: Any) -> Any:
        """Count the tokens up to a step, or up to each of several."""
        return np.interp(step, *self._counted)

    def step_at(self, tokens: float) -> float:
        return float(np.interp(tokens, *self._counted[::-1]))

    def edit_at(self, step: float) -> Edit:
        return self.ramp.edit_at(math.floor(step)) if self.ramp else self.edit

    def progress(self) -> str:
        """Say how far it came, in words that follow its name."""
        if self.has_diverged:
            return "diverged"
        if not self.has_trained:
            return "has trained no step" if self.ending or self.settings else "is missing"
        if self.is_finished:
            return "is finished"
        return f"is unfinished, at step {self.step}" + (f" of {self.last_step}" if self.last_step else "")


def _has_risen(losses: Sequence[float]) -> bool:
    return bool(losses) and losses[-1] > RISE * min(losses)
