"""Say how much slower an arm is than its baseline, and what that costs it in loss."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...errors import DirgeoError, explaining
from ...geometry.edit import Edit
from ...run_record import STEP_TIME, TRAINING_LOSS
from ..runs import Run
from .arms import Arm, differing
from .paired import Contrast, Paired

AGREEMENT = 1.1
"""Step times are usable if the pairs' ratios are within this factor of each other."""
STEADINESS = 1.5
"""And if no run's upper quartile is more than this multiple of its lower one."""
LEEWAY = 1.03
"""The median ratio counts only up to this multiple of the smallest."""
JITTER = 1.01
"""A slowdown within this factor is taken for noise before an arm is said to hurt."""
_FEWEST_STEPS = 10


@dataclass
class Overheads:
    """What the user knows of the arms' step times, each as a share of the baseline's."""

    by_arm: dict[str, float] = field(default_factory=dict)
    """Under "" is the one for all other arms."""
    by_site: dict[str, float] = field(default_factory=dict)
    device: str = ""

    @classmethod
    def parse(cls, given: Sequence[str]) -> "Overheads":
        """Read the values of --overhead: `1.2%`, `ARM=1.2%`, or the JSON that `dirgeo qualify` wrote."""
        known = cls()
        remedy = "Give a percentage such as 1.2% or value-full=1.2%, or the JSON file of `dirgeo qualify`."
        for text in given:
            with explaining(f"Cannot use --overhead {text}", remedy):
                if text.endswith("%"):
                    arm, _, number = text[:-1].rpartition("=")
                    known.by_arm[arm] = float(number) / 100
                else:
                    stored = json.loads(Path(text).read_bytes())
                    known.by_site = {site: float(x) for site, x in stored["overhead"].items()}
                    known.device = stored["device"]
            if not all(-1 < x < math.inf for x in (*known.by_arm.values(), *known.by_site.values())):
                raise DirgeoError(f"--overhead {text} must be a number above -100%.")
        return known

    def check_names(self, names: Sequence[str]) -> None:
        if unknown := sorted(self.by_arm.keys() - {"", *names}):
            raise DirgeoError(
                f"--overhead names {unknown[0]}, which is no arm. Choose from: {', '.join(names)}."
            )

    def of(self, arm: Arm) -> tuple[float, str] | None:
        """Return the arm's step time over its baseline's, and where that comes from."""
        assert arm.baseline
        for name in (*arm.aliases, ""):
            if name in self.by_arm:
                return 1 + self.by_arm[name], "as given"
        own, base = self._of_edit(arm.edit), self._of_edit(arm.baseline.edit)
        if not self.by_site or not (own and base) or {*differing(arm.example, arm.baseline.example)} - {"lr"}:
            return None
        return own / base, f"as qualified on {self.device}"

    def _of_edit(self, edit: Edit) -> float | None:
        """Qualifying times each site alone, in its default form."""
        if edit.is_none:
            return 1
        is_timed = edit == Edit(edit.sites) and self.by_site.keys() >= {*edit.sites}
        return 1 + sum(self.by_site[site] for site in edit.sites) if is_timed else None


class Cost:
    """The arm's time for a token over the baseline's, and the difference in loss after equal time.

    "Helps" must hold at the ratio `least`, and "hurts" at `surely`. Neither falls when a run of the arm gets
    slower, so that can never improve its verdict, and neither follows a ratio that only some seeds show.
    """

    def __init__(self, contrast: Contrast, known: Overheads) -> None:
        self.contrast = contrast
        times = {seed: tuple(map(_token_time, pair)) for seed, pair in contrast.pairs.items()}
        ratios = {seed: own / base for seed, (own, base) in times.items() if own and base}
        self.measured = Paired.of(ratios) if ratios else None
        devices = ([run.hardware.get("device") for run in pair] for pair in contrast.pairs.values())
        is_alike = not any(all(pair) and pair[0] != pair[1] for pair in devices)
        ordered = sorted(ratios.values())
        self.flaw = self._flaw(ordered) if is_alike else "the runs of a pair were on different hardware"
        """Why the measured times are unusable."""
        given = known.of(contrast.arm)
        self.is_given, self.source = given is not None, given[1] if given else "as measured"
        self.is_unqualified = bool(known.by_site) and not given
        if given or not (ordered and is_alike):
            self.least = self.surely = given[0] if given else 1.0
        else:
            self.least = min(statistics.median_low(ordered), LEEWAY * ordered[0])
            self.surely = max(ordered[0] / JITTER, min(ordered[-1] * JITTER, 1))
        self.ratio = self.least if given or not self.flaw else None
        """The one that is reported."""

    def _flaw(self, ratios: Sequence[float]) -> str | None:
        if not ratios:
            return "none were logged"
        if ratios[-1] > AGREEMENT * ratios[0]:
            return f"the seeds disagree, from {ratios[0] - 1:+.0%} to {ratios[-1] - 1:+.0%}"
        if not all(_is_steady(run) for pair in self.contrast.pairs.values() for run in pair):
            return "they vary too much within a run"
        return None

    def difference(self, ratio: float | None = None) -> Paired | None:
        """Subtract the losses when the faster run of a pair ends, and the slower one is still behind.

        All seeds take the mean of what that costs, so that a slower arm can only shift the interval upward.
        """
        by_tokens, ratio = self.contrast.loss_difference(), ratio or self.ratio
        if by_tokens is None or ratio is None:
            return None
        lag = statistics.fmean(self._lag(run, max(ratio, 1 / ratio)) for run in self._slower(ratio))
        return by_tokens.plus(lag if ratio > 1 else -lag)

    def is_readable(self, ratio: float) -> bool:
        """Tell whether the slower runs have a loss as early as equal time leaves them."""
        factor = max(ratio, 1 / ratio)
        return ratio == 1 or all(self._behind(factor) >= self._curve(x)[0][0] for x in self._slower(ratio))

    def _slower(self, ratio: float) -> list[Run]:
        return [pair[0] if ratio > 1 else pair[1] for pair in self.contrast.pairs.values()]

    def _behind(self, factor: float) -> float:
        start = max(x.start_tokens for pair in self.contrast.pairs.values() for x in pair)
        return start + (self.contrast.tokens - start) / factor

    def _lag(self, run: Run, factor: float) -> float:
        """Take the highest loss from there to the horizon, so that a lucky validation cannot pay for time."""
        tokens, losses = self._curve(run)
        behind, horizon = self._behind(factor), self.contrast.tokens
        ends = np.interp([behind, horizon], tokens, losses)
        return float(max(*ends, *losses[(tokens > behind) & (tokens < horizon)]) - ends[1])

    def _curve(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """Return the run's losses, with one more halfway to the first, judged from the training loss."""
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


def _token_times(run: Run) -> np.ndarray:
    seconds = run.curves.get(STEP_TIME, {})
    steps = np.array(list(seconds))
    return np.array(list(seconds.values())) / (run.tokens_at(steps) - run.tokens_at(steps - 1))


def _token_time(run: Run) -> float | None:
    """Return the median of the device seconds for a token, which saves and validations do not move."""
    if not run.curves.get(STEP_TIME):
        return None
    return float(np.median(_token_times(run))) * int(run.settings.get("world_size", 1))


def _is_steady(run: Run) -> bool:
    if len(times := _token_times(run)) < _FEWEST_STEPS:
        return True
    low, high = np.quantile(times, [0.25, 0.75])
    return bool(high <= STEADINESS * low)
