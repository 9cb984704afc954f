"""Say how much slower an arm is than its baseline, and what that costs it in loss."""

import statistics
from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np

from ...geometry.edit import Edit
from ...run_record import STEP_TIME, TRAINING_LOSS
from ..overheads import EVERY_ARM, Overheads
from ..runs import Run
from .paired import Contrast, Paired

AGREEMENT = 1.1
"""Step times are usable if the pairs' ratios are within this factor of each other."""
STEADINESS = 1.5
"""Usable step times also need each run's upper quartile to be at most this multiple of its lower quartile."""
LEEWAY = 1.03
"""The median ratio counts only up to this multiple of the smallest."""
JITTER = 1.01
"""A slowdown within this factor counts as noise, when deciding whether an arm hurts."""
_FEWEST_STEPS = 10


class Source(Enum):
    MEASURED = auto()
    GIVEN = auto()
    QUALIFIED = auto()


class Flaw(Enum):
    """Why the measured step times are unusable."""

    NOT_LOGGED = auto()
    OTHER_HARDWARE = auto()
    SEEDS_DISAGREE = auto()
    UNSTEADY = auto()


class Cost:
    """The ratio of the arm's time per token to the baseline's, and the difference in loss after equal time.

    "Helps" must hold at the ratio `least`, and "hurts" at `surely`. Neither falls when a run of the arm gets
    slower, so a slowdown can never improve a verdict. Neither follows a ratio that only some seeds show.
    """

    def __init__(self, contrast: Contrast, known: Overheads, differs_only_in_edit: bool = True) -> None:
        self.contrast, self.known = contrast, known
        runs = [run for pair in contrast.pairs.values() for run in pair]
        self._start = max((float(run.tokens_at(run.origin.step)) for run in runs), default=0)
        """The tokens that the runs share with their trunk, and that neither is charged for."""
        times = {seed: [self._token_time(run) for run in pair] for seed, pair in contrast.pairs.items()}
        ratios = {seed: own / base for seed, (own, base) in times.items() if own and base}
        self.measured = Paired.of(ratios) if ratios else None
        ordered = sorted(ratios.values())
        self.flaw = self._flaw(ordered)
        given, qualified = self._given(), self._qualified() if differs_only_in_edit else None
        self.source = Source.GIVEN if given else Source.QUALIFIED if qualified else Source.MEASURED
        if given or qualified or self.flaw in (Flaw.NOT_LOGGED, Flaw.OTHER_HARDWARE):
            self.least = self.surely = given or qualified or 1.0
        else:
            self.least = min(statistics.median_low(ordered), LEEWAY * ordered[0])
            self.surely = max(ordered[0] / JITTER, min(ordered[-1] * JITTER, 1))
        self.ratio = None if self.flaw and self.source is Source.MEASURED else self.least
        """The ratio that is reported."""

    def _given(self) -> float | None:
        """Return the ratio of --overhead. The share for every arm counts only in steps that had the edit."""
        by_arm = self.known.by_arm
        if name := next((name for name in self.contrast.arm.aliases if name in by_arm), None):
            return 1 + by_arm[name]
        if EVERY_ARM not in by_arm:
            return None
        edited = self._mean_over_steps(self.contrast.arm.example, lambda edit: float(not edit.is_none))
        return 1 + by_arm[EVERY_ARM] * (edited or 1)

    def _qualified(self) -> float | None:
        own, base = (self._mean_over_steps(x.example, self.known.of_edit) for x in self.contrast.sides)
        return (1 + own) / (1 + base) if self.known.by_site and own is not None and base is not None else None

    def _stretches(self, run: Run) -> list[tuple[float, float, Edit]]:
        """Return the compared steps of a run, in pieces that each have one edit."""
        if not (self.contrast.pairs and run.has_trained and self.contrast.tokens > self._start):
            return [(0, 1, run.edit)]
        return run.stretches(run.step_at(self._start), run.step_at(self.contrast.tokens))

    def _mean_over_steps(self, run: Run, value_of: Callable[[Edit], float | None]) -> float | None:
        return _weighted([(value_of(edit), end - begin) for begin, end, edit in self._stretches(run)])

    def _token_time(self, run: Run) -> float | None:
        """Return the device seconds for a token. Medians leave out saves and validations."""
        medians = [(float(np.median(x)) if len(x) else None, steps) for x, steps in self._times(run)]
        return _weighted(medians)

    def _times(self, run: Run) -> list[tuple[np.ndarray, float]]:
        """Return each stretch's logged times for a token, and its number of steps."""
        steps, times = token_times(run)
        if len(stretches := self._stretches(run)) == 1 and len(run.stretches(0, run.step)) == 1:
            return [(times, 1)]  # steps beyond the compared ones did the same work
        return [(times[(steps > begin) & (steps <= end)], end - begin) for begin, end, _ in stretches]

    def _flaw(self, ratios: Sequence[float]) -> Flaw | None:
        pairs = self.contrast.pairs.values()
        devices = ([run.hardware.get("device") for run in pair] for pair in pairs)
        if any(own and base and own != base for own, base in devices):
            return Flaw.OTHER_HARDWARE
        if not ratios:
            return Flaw.NOT_LOGGED
        if ratios[-1] > AGREEMENT * ratios[0]:
            return Flaw.SEEDS_DISAGREE
        if not all(_is_steady(times) for pair in pairs for run in pair for times, _ in self._times(run)):
            return Flaw.UNSTEADY
        return None

    def difference(self, ratio: float | None = None) -> Paired | None:
        """Subtract the losses when the faster run of a pair ends, and the slower one is still behind.

        Every seed is charged the mean cost, so that a slower arm can only shift the interval upward.
        """
        by_tokens, ratio = self.contrast.loss_difference(), ratio or self.ratio
        if by_tokens is None or ratio is None:
            return None
        lag = statistics.fmean(self._lag(run, max(ratio, 1 / ratio)) for run in self._slower(ratio))
        return by_tokens.plus(lag if ratio > 1 else -lag)

    def is_readable(self, ratio: float) -> bool:
        """Return whether the slower runs have a loss early enough for a comparison at equal time."""
        factor = max(ratio, 1 / ratio)
        return ratio == 1 or all(self._behind(factor) >= self._curve(x)[0][0] for x in self._slower(ratio))

    def _slower(self, ratio: float) -> list[Run]:
        return [pair[0] if ratio > 1 else pair[1] for pair in self.contrast.pairs.values()]

    def _behind(self, factor: float) -> float:
        return self._start + (self.contrast.tokens - self._start) / factor

    def _lag(self, run: Run, factor: float) -> float:
        """Return how much higher the loss is when the run is `factor` times slower.

        It takes the highest loss from that point to the horizon, so that a lucky validation cannot hide the
        cost.
        """
        tokens, losses = self._curve(run)
        behind, horizon = self._behind(factor), self.contrast.tokens
        ends = np.interp([behind, horizon], tokens, losses)
        return float(max(*ends, *losses[(tokens > behind) & (tokens < horizon)]) - ends[1])

    def _curve(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """Return the run's losses, with an extra point halfway to the first validation.

        That point is estimated from the training loss.
        """
        tokens, losses = self.contrast.points[run]
        first = run.step_at(tokens[0])
        training = [x for step, x in run.curves[TRAINING_LOSS].items() if run.start < step <= first]
        if (count := len(training)) < _FEWEST_STEPS:
            return tokens, losses
        # Two windows of a fifth, the later one ending at the first validation.
        middle, end = training[3 * count // 10 : count // 2], training[-(count // 5) :]
        fall = max(statistics.median(middle) - statistics.median(end), 0)
        halfway = run.tokens_at((run.start + first) / 2)
        return np.insert(tokens, 0, halfway), np.insert(losses, 0, losses[0] + fall)


def token_times(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return the timed steps, and the seconds of all devices together for a token of each."""
    if not (seconds := run.curves.get(STEP_TIME)):
        return np.zeros(0), np.zeros(0)
    steps, devices = np.array(list(seconds)), run.settings.get("world_size", 1)
    return steps, devices * np.array(list(seconds.values())) / (
        run.tokens_at(steps) - run.tokens_at(steps - 1)
    )


def _weighted(values: Sequence[tuple[float | None, float]]) -> float | None:
    """Return the weighted mean, or None if a value is missing that weighs more than a hundredth."""
    known = [(value, weight) for value, weight in values if value is not None]
    total = sum(weight for _, weight in known)
    if total < 0.99 * sum(weight for _, weight in values):
        return None
    return known[0][0] if len(known) == 1 else sum(value * weight for value, weight in known) / total


def _is_steady(times: np.ndarray) -> bool:
    if len(times) < _FEWEST_STEPS:
        return True
    low, high = np.quantile(times, [0.25, 0.75])
    return bool(high <= STEADINESS * low)
