"""Say whether an edit helps, net of its step time, and how many seeds would tell if the runs cannot."""

import math
from dataclasses import dataclass

from .paired import Arm, Comparison, Paired, quantile

HELPS, HURTS, CANNOT_TELL = "helps", "hurts", "cannot tell"
MOST_SEEDS = 1000
_POWER = 0.84  # standard errors, for four chances in five


@dataclass(frozen=True)
class Verdict:
    word: str
    sentence: str
    seeds_needed: int | None = None
    """In all, if the runs cannot tell and more seeds would."""


def verdict_on(comparison: Comparison, arm: Arm) -> Verdict:
    """Judge an edited arm. It helps if its interval is below zero, at equal tokens and at equal cost."""
    by_tokens, by_cost = comparison.loss_difference(arm), comparison.equal_cost_difference(arm)
    undecided = f"We cannot tell whether {arm.label} helps"
    if by_tokens is None:
        return Verdict(CANNOT_TELL, f"{undecided}: it has no seed in common with the baseline.")
    pairs = (each.runs[seed] for each in (arm, comparison.baseline) for seed in by_tokens.by_seed)
    if diverged := [run.folder.name for run in pairs if run.has_diverged]:
        return Verdict(
            CANNOT_TELL, f"{undecided}: {' and '.join(diverged)} diverged. Try a lower learning rate."
        )
    found = f"the {comparison.loss_name} changes by {_shown(by_tokens)} at equal tokens"
    if by_cost is None:
        found += ". The logs cannot give that at equal cost, which needs step times and several validations"
    else:
        found += f", and by {_shown(by_cost)} at equal cost"
    net = by_cost or by_tokens
    if _side(by_tokens) == _side(net) == -1:
        return Verdict(HELPS, f"{arm.label} helps{', also at equal cost' if by_cost else ''}: {found}.")
    if _side(net) == 1:
        return Verdict(HURTS, f"{arm.label} hurts{' at equal cost' if by_cost else ''}: {found}.")
    if net.margin is None:
        return Verdict(CANNOT_TELL, f"{undecided}: {found}. One seed shows no noise; train at least 3.", 3)
    counts = [_seeds_needed(each) for each in ((net, by_tokens) if net.mean < 0 else (net,))]
    if None in counts or (net.mean < 0 <= by_tokens.mean):
        return Verdict(
            CANNOT_TELL, f"{undecided}: {found}. That is too close to zero for any usual number of seeds."
        )
    needed = max(count or 0 for count in counts)
    return Verdict(CANNOT_TELL, f"{undecided}: {found}. About {needed} seeds would tell.", needed)


def _side(difference: Paired) -> int:
    is_clear = difference.margin is not None and abs(difference.mean) > difference.margin
    return int(math.copysign(1, difference.mean)) if is_clear else 0


def _seeds_needed(difference: Paired) -> int | None:
    """Count the seeds at which a difference and a spread of this size would most likely show."""
    seeds = len(difference.by_seed)
    spread = (difference.margin or 0) / quantile(seeds) * math.sqrt(seeds)
    counts = range(seeds + 1, MOST_SEEDS + 1)
    return next(
        (n for n in counts if (quantile(n) + _POWER) * spread < abs(difference.mean) * math.sqrt(n)), None
    )


def _shown(difference: Paired) -> str:
    margin = "" if difference.margin is None else f" ± {difference.margin:.3f}"
    return f"{difference.mean:+.3f}{margin}"
