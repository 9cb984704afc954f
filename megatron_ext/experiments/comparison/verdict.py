"""Decide whether an arm helps, net of its step time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from ..runs import Run
from .accounting import Account
from .arms import Arm
from .cost import Cost
from .paired import SAME_LENGTH, Contrast, Paired, quantile

HELPS, HURTS, CANNOT_TELL = "helps", "hurts", "cannot tell"
MOST_SEEDS = 1000
USUAL_SEEDS = 3
_POWER = 0.84  # standard errors, for four chances in five


class Why(Enum):
    """Why the runs cannot tell."""

    # The losses say nothing about the arm, whichever way they point.
    OTHER_SIZE = auto()
    OTHER_TEXT = auto()
    UNDECLARED = auto()
    DIVERGED = auto()
    NO_PAIR = auto()
    RAMP_NOT_OVER = auto()
    # The side that lost may have lost unfairly.
    EARLY = auto()
    UNTRIED_RATE = auto()
    LONGER_SCHEDULE = auto()
    COST_BEFORE_VALIDATION = auto()
    UNSTABLE_BEST_RATE = auto()
    BETWEEN_VALIDATIONS = auto()
    # The comparison is fair, and its interval includes zero.
    ONE_SEED = auto()
    SLOWER = auto()
    COST_WITHIN_NOISE = auto()
    ONLY_FASTER = auto()
    NOISE = auto()


@dataclass(frozen=True)
class Reason:
    """A `Why`, with what it is about."""

    why: Why
    arm: Arm | None = None
    run: Run | None = None
    settings: Sequence[str] = ()
    rate: float | None = None


@dataclass(frozen=True)
class Verdict:
    word: str
    by_tokens: Paired | None = None
    """The arm's loss minus the baseline's. None if that difference says nothing about the arm."""
    by_cost: Paired | None = None
    """The same after equal time. None also if the step times are unusable."""
    reason: Reason | None = None
    """None unless the word is "cannot tell"."""
    seeds_needed: int | None = None
    """The total number of seeds needed, if the word is "cannot tell" and more seeds would decide it."""
    is_fair: bool = True
    """False if the runs' difference may be due to something other than the arm and luck."""


def verdict_on(contrast: Contrast, cost: Cost, account: Account) -> Verdict:
    verdict = _judge(contrast, cost, account)
    return replace(verdict, is_fair=verdict.is_fair and contrast.is_final)


def _judge(contrast: Contrast, cost: Cost, account: Account) -> Verdict:
    if obstacle := next(_obstacles(contrast, account), None):
        return Verdict(CANNOT_TELL, reason=obstacle, is_fair=False)
    by_tokens, by_cost = contrast.loss_difference(), cost.difference()
    assert by_tokens
    gain, loss = (cost.difference(ratio) or by_tokens for ratio in (cost.least, cost.surely))
    word = HELPS if by_tokens.side == gain.side == -1 else HURTS if loss.side == 1 else CANNOT_TELL
    if word == CANNOT_TELL:
        why, seeds = _what_would_tell(by_tokens, by_cost)
        return Verdict(word, by_tokens, by_cost, Reason(why), seeds)
    if doubt := next(_doubts(contrast, cost, word), None):
        return Verdict(CANNOT_TELL, by_tokens, by_cost, doubt, is_fair=False)
    return Verdict(word, by_tokens, by_cost)


def _what_would_tell(by_tokens: Paired, by_cost: Paired | None) -> tuple[Why, int | None]:
    net = by_cost or by_tokens
    if by_tokens.margin is None:
        return Why.ONE_SEED, USUAL_SEEDS
    if not by_cost and by_tokens.side == -1:
        return Why.SLOWER, None
    if net.side == 1:
        return Why.COST_WITHIN_NOISE, None
    if net.mean < 0 <= by_tokens.mean and net.side:
        return Why.ONLY_FASTER, None
    # "Helps" must hold at equal tokens too.
    counts = [seeds_to_show(x, x.mean) for x in ((net, by_tokens) if net.mean < 0 else (net,))]
    return Why.NOISE, None if None in counts else max(count or 0 for count in counts)


def _obstacles(contrast: Contrast, account: Account) -> Iterator[Reason]:
    """Yield the reasons why the losses say nothing about the arm, whichever way they point."""
    arm = contrast.arm
    if arm.size and contrast.baseline.size not in (None, arm.size):
        yield Reason(Why.OTHER_SIZE)
    if account.other_text:
        yield Reason(Why.OTHER_TEXT, settings=account.other_text)
    if account.confounders:
        yield Reason(Why.UNDECLARED, settings=account.confounders)
    for side, choice in contrast.choices.items():
        if choice.unstable >= {rate for rate, losses in choice.losses.items() if losses} and choice.unstable:
            yield Reason(Why.DIVERGED, side, rate=min(choice.unstable))
    if not contrast.pairs:
        yield Reason(Why.NO_PAIR)
    for run in (run for pair in contrast.pairs.values() for run in pair):
        if run.ramp and not run.ramp.is_over_at(round(run.step_at(contrast.tokens))):
            yield Reason(Why.RAMP_NOT_OVER, run=run)


def _doubts(contrast: Contrast, cost: Cost, word: str) -> Iterator[Reason]:
    """Yield the reasons why the side that lost may have lost unfairly."""
    loser, winner = contrast.sides[::-1] if word == HELPS else contrast.sides
    if not contrast.is_final and len({contrast.reach(x) for x in contrast.runs if not x.has_diverged}) > 1:
        yield Reason(Why.EARLY)
    rates = contrast.choices[loser].untried()
    if contrast.is_sweep and "lr" not in loser.example.ignored:
        rates += sorted({run.rate for run in contrast.compared[winner].values()} - loser.by_rate.keys())
    if rates:
        yield Reason(Why.UNTRIED_RATE, loser, rate=rates[0])
    ends = [max(map(_planned_tokens, contrast.chosen[side].values())) for side in (loser, winner)]
    decays = loser.example.settings.get("lr_decay_style", "constant") != "constant"
    if decays and ends[1] < SAME_LENGTH * ends[0]:
        yield Reason(Why.LONGER_SCHEDULE, loser)
    if not cost.is_readable(max(cost.least, 1) if word == HELPS else min(cost.surely, 1)):
        yield Reason(Why.COST_BEFORE_VALIDATION)
    if word == HURTS:
        return
    with_unstable = contrast.choices[loser].chosen(with_unstable=True)
    if not _is_gain(contrast.loss_difference(pairs=contrast.paired(contrast.chosen[winner], with_unstable))):
        yield Reason(Why.UNSTABLE_BEST_RATE)
    if not _is_gain(contrast.over_pairs(lambda *pair: _against_next_loss(contrast, *pair))):
        yield Reason(Why.BETWEEN_VALIDATIONS)


def _is_gain(difference: Paired | None) -> bool:
    return difference is not None and difference.side == -1


def _planned_tokens(run: Run) -> float:
    return float(run.tokens_at(run.last_step or run.step))


def _against_next_loss(contrast: Contrast, run: Run, base: Run) -> float | None:
    """Return the arm's loss minus the baseline's loss at its next validation, unless one is near.

    Interpolation would favour the arm, since a line between two validations lies above a falling curve.
    """
    tokens = contrast.points[base][0]
    is_near = np.any(np.abs(tokens / contrast.tokens - 1) <= 1 - SAME_LENGTH)
    own = contrast.loss(run)
    baseline = contrast.loss(base, None if is_near else tokens[tokens > contrast.tokens][0])
    return None if own is None or baseline is None else own - baseline


def seeds_to_show(difference: Paired, size: float) -> int | None:
    """Count the seeds with which a difference of `size` would most likely show, at the measured spread."""
    seeds = len(difference.by_seed)
    spread = (difference.margin or 0) / quantile(seeds) * math.sqrt(seeds)
    counts = range(seeds + 1, MOST_SEEDS + 1)
    return next((n for n in counts if (quantile(n) + _POWER) * spread < abs(size) * math.sqrt(n)), None)
