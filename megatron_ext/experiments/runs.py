"""Define `Run`: its edit, seed, settings, curves, scores and progress."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..analysis.evaluation import Evaluation
from ..checkpoints.history import Change
from ..geometry.edit import Edit
from ..geometry.ramp import Ramp
from ..run_record import (
    TOKENS,
    TRAINING_LOSS,
    VALIDATION_LOSS,
    Curve,
    Ending,
)
from ..settings.definition import RunDefinition
from .folder import RunEntry
from .probes import ProbeResult

RISE = 1.1
"""A run has diverged if its loss ends above this multiple of its lowest loss."""


class Phase(NamedTuple):
    """A stretch of a run that trains toward one edit."""

    edit: Edit
    ramp: Ramp | None
    until: float = math.inf
    """Its last step."""


class Beginning(NamedTuple):
    """How a run's first launch began. Earlier releases and Megatron's own script recorded no ids."""

    step: int = 0
    run: str | None = None
    parent: str | None = None
    """The id of the run whose checkpoint it began from."""
    parent_step: int | None = None
    path: str | None = None
    """The folder of that checkpoint."""


@dataclass(frozen=True, eq=False)
class Run:
    """One training run. Until it logs something, it has no settings, and no seed unless it was planned."""

    folder: Path
    edit: Edit
    """The edit that it trains toward."""
    seed: int | None
    settings: dict[str, Any] = field(default_factory=dict)
    """The arguments of its last launch."""
    curves: dict[str, Curve] = field(default_factory=dict)
    zero_shot: Evaluation | None = None
    ramp: Ramp | None = None
    earlier: tuple[Phase, ...] = ()
    """What it trained with before its present edit and ramp."""
    origin: Beginning = field(default_factory=Beginning)
    start: int = 0
    """The step after which it branched from another run, or changed its edit."""
    start_tokens: float = 0
    last_step: int | None = None
    """The step at which it is meant to end."""
    first_losses: dict[str, float] = field(default_factory=dict)
    """The losses of the validation at `start`, if the run began from trained weights."""
    ending: Ending | None = None
    cause: str = ""
    is_running: bool = False
    changes: list[Change] = field(default_factory=list)
    """The settings that changed between two of its launches."""
    warnings: list[str] = field(default_factory=list)
    """What its launches warned of."""
    holds_another_run: bool = False
    """Whether its folder also has launches of another edit or seed, which did not lead to its weights."""
    has_stale_scores: bool = False
    """Whether stored scores were left out, because their model or task has changed."""
    hardware: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    peak_memory: int | None = None
    flops_per_token: float | None = None
    probe: ProbeResult | None = None
    entry: RunEntry | None = None
    """What `dirgeo ab` planned for this folder."""
    is_planned_baseline: bool = False
    ignored: frozenset[str] = frozenset()
    """The settings that the user knows to make no difference."""

    @cached_property
    def definition(self) -> RunDefinition:
        return definition_of(self.settings)

    @cached_property
    def rate(self) -> float:
        """The peak learning rate, or 0 if it is not known."""
        planned = self.entry and self.entry.rate
        return planned or self.settings.get("lr") or 0

    @cached_property
    def validation_tags(self) -> set[str]:
        """The tags of the validation losses. With --multiple-validation-sets, each ends in its set's name."""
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
        """Whether it has trained and validated its last step.

        If the log does not say which step is the last, the latest logged step counts as the last.
        """
        if not self.has_trained or self.ending is Ending.FINISHED:
            return self.has_trained
        if any(self.step not in self.curves[tag] for tag in self.validation_tags):
            return False
        if samples := self.settings.get("train_samples"):
            planned = samples * self.settings["seq_length"]
            return self.tokens_at(self.step + 1) > planned and self._has_validated_if_asked
        return self.step >= (self.last_step or 0) and self._has_validated_if_asked

    @property
    def _has_validated_if_asked(self) -> bool:
        return bool(self.validation_tags) or not self.settings.get("eval_iters")

    @property
    def ramps_out(self) -> bool:
        """Whether it trains with an edit, and later removes the edit."""
        if self.ramp is None or not self.edit.is_none:
            return False
        return self.ramp.after > self.start or not self.start

    @property
    def settled(self) -> int:
        """The step after which the run's initial edit is fully applied."""
        return self.ramp.after + self.ramp.steps if self.ramp and not self.ramps_out else self.start

    def _settled_losses(self, tag: str) -> list[float]:
        """Return the finite losses after the edit is fully applied.

        A trained model's loss jumps when an edit is added, and that must not count as a rise.
        """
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
        """Steps and their token counts, extrapolated far beyond both ends with the batch size at each end."""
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

    def _phase_at(self, step: float) -> Phase:
        return next((phase for phase in self.earlier if step <= phase.until), Phase(self.edit, self.ramp))

    def edit_at(self, step: float) -> Edit:
        edit, ramp, _ = self._phase_at(step)
        return ramp.edit_at(math.floor(step)) if ramp else edit

    def stretches(self, first: float, last: float) -> list[tuple[float, float, Edit]]:
        """Split the steps after `first` where a step's work changes. Return each piece's bounds and edit.

        A ramp changes only the scales, so each of its steps costs as much as its full edit.
        """
        phases = *self.earlier, Phase(self.edit, self.ramp)
        ramps = [phase.ramp for phase in phases if phase.ramp]
        cuts = {x.until for x in phases} | {x.after for x in ramps} | {x.after + x.steps for x in ramps}
        pieces: list[tuple[float, float, Edit]] = []
        for begin, end in pairwise([first, *sorted(x for x in cuts if first < x < last), last]):
            edit, ramp, _ = self._phase_at(end)
            if ramp and not ramp.is_over_at(math.ceil(end)):
                edit = ramp.carrier if end > ramp.after else ramp.start
            if pieces and pieces[-1][2] == edit:
                begin = pieces.pop()[0]
            pieces.append((begin, end, edit))
        return pieces

    def progress(self) -> str:
        """Describe the run's progress, in words that follow its name."""
        if self.has_diverged:
            return "diverged"
        if self.is_running and not self.has_trained:
            return "is starting"
        if not self.has_trained:
            return "has trained no step" if self.ending or self.settings else "is missing"
        if self.is_finished:
            return "is finished"
        state = "running" if self.is_running else "unfinished"
        return f"is {state}, at step {self.step}" + (f" of {self.last_step}" if self.last_step else "")


def definition_of(settings: dict[str, Any]) -> RunDefinition:
    """Return the definition of a run, ignoring an empty `padded_vocab_size`.

    A new run does not record that setting, but a resumed run does. This must not count as a difference.
    """
    return RunDefinition.of({name: x for name, x in settings.items() if x or name != "padded_vocab_size"})


def _has_risen(losses: Sequence[float]) -> bool:
    return bool(losses) and losses[-1] > RISE * min(losses)
