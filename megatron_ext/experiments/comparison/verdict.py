"""Say whether an arm helps, net of its step time. The sentence holds everything that the word rests on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...geometry.edit import NONE
from ..runs import Run
from .accounting import Account, listing
from .arms import of_measured_text, of_model_or_data
from .cost import Cost
from .paired import SAME_LENGTH, Contrast, Paired, quantile

HELPS, HURTS, CANNOT_TELL = "helps", "hurts", "cannot tell"
MOST_SEEDS = 1000
_POWER = 0.84  # standard errors, for four chances in five


@dataclass(frozen=True)
class Verdict:
    word: str
    sentence: str
    seeds_needed: int | None = None
    """In all, if the runs cannot tell and more seeds would."""
    is_fair: bool = True
    """False if the runs' difference may be due to something other than the arm and luck."""


def verdict_on(contrast: Contrast, cost: Cost, unknown: Sequence[Run] = ()) -> Verdict:
    """Judge an arm. `unknown` are runs that logged too little to tell their arm."""
    account = Account(contrast, unknown)
    verdict = _judge(contrast, cost, account)
    sentence = " ".join([verdict.sentence, *_remarks(contrast, cost), *account.sentences()])
    return replace(verdict, sentence=sentence, is_fair=verdict.is_fair and contrast.is_final)


def _judge(contrast: Contrast, cost: Cost, account: Account) -> Verdict:
    label, by_tokens = contrast.arm.label, contrast.loss_difference()
    undecided = f"We cannot tell whether {label} helps"
    if obstacle := next(_obstacles(contrast, account), None):
        return Verdict(CANNOT_TELL, f"{undecided}: {obstacle}", is_fair=False)
    assert by_tokens
    by_cost = cost.difference()
    found = f"the {contrast.loss_name} changes by {by_tokens.shown('+.3f')} at equal tokens"
    if by_cost:
        bound = "" if cost.is_readable(cost.least) else "at best " if cost.least > 1 else "at worst "
        found += f", and by {bound}{by_cost.shown('+.3f')} at equal cost"
    gain, loss = (cost.difference(ratio) or by_tokens for ratio in (cost.least, cost.surely))
    word = HELPS if by_tokens.side == gain.side == -1 else HURTS if loss.side == 1 else CANNOT_TELL
    if word == CANNOT_TELL:
        advice, seeds = _what_would_tell(by_tokens, by_cost)
        return Verdict(word, f"{undecided}: {found}. {advice}", seeds)
    if doubt := next(_doubts(contrast, cost, word), None):
        return Verdict(CANNOT_TELL, f"{undecided}: {found}, but {doubt}", is_fair=False)
    if word == HELPS:
        return Verdict(word, f"{label} helps{', also at equal cost' if by_cost else ''}: {found}.")
    if not by_cost and by_tokens.side != 1:
        found += f", and by {loss.shown('+.3f')} at the {cost.surely - 1:+.0%} of time that every seed shows"
    return Verdict(word, f"{label} hurts{' at equal cost' if by_cost else ''}: {found}.")


def _what_would_tell(by_tokens: Paired, by_cost: Paired | None) -> tuple[str, int | None]:
    net = by_cost or by_tokens
    if by_tokens.margin is None:
        return "With one seed, a real difference cannot be told from luck. Train at least 3.", 3
    if not by_cost and by_tokens.side == -1:
        return "But it was slower in every seed, by enough to undo that.", None
    if net.side == 1:
        return "That cost is within the noise of the step times. Pass --overhead to count it.", None
    if net.mean < 0 <= by_tokens.mean:
        return "So it gains only by its speed, which may be the machine's and not its own.", None
    counts = [_seeds_needed(each) for each in ((net, by_tokens) if net.mean < 0 else (net,))]
    if None in counts:
        return "That is too close to zero for any usual number of seeds.", None
    needed = max(count or 0 for count in counts)
    return f"About {needed} seeds would tell.", needed


def _obstacles(contrast: Contrast, account: Account) -> Iterator[str]:
    """Yield the reasons why the losses say nothing about the arm, whichever way they point."""
    arm, names = contrast.arm, account.differences
    override = "If that makes no difference, pass --ignore-setting with each name."
    if arm.size and contrast.baseline.size not in (None, arm.size):
        yield (
            f"it has the size {arm.size}, and its baseline the size {contrast.baseline.size}. "
            f"Include the baseline's runs of the size {arm.size}."
        )
    if texts := of_measured_text(names, arm.example):
        yield (
            "its loss and the baseline's are not of the same text, "
            f"since {listing(texts)} differs. {override}"
        )
    if undeclared := [] if account.is_declared else of_model_or_data(names):
        yield f"it and the baseline differ in their model or data, in {listing(undeclared)}. {override}"
    for side, choice in contrast.choices.items():
        if choice.unstable >= {rate for rate, losses in choice.losses.items() if losses} and choice.unstable:
            where = " at every rate that has a result" if side.is_sweep else ""
            yield f"a run of {side.label} diverged{where}. Try a lower learning rate."
    if not contrast.pairs:
        yield "no seed has a result in both it and the baseline."
    for run in (run for pair in contrast.pairs.values() for run in pair):
        if run.ramp and not run.ramp.is_over_at(step := round(run.step_at(contrast.tokens))):
            yield (
                f"the edit never came fully {'out' if run.edit.is_none else 'in'}. "
                f"At step {step} it was {run.edit_at(step)}, and its ramp ends "
                f"at step {run.ramp.after + run.ramp.steps + 1}. Train longer, or shorten the ramp."
            )


def _doubts(contrast: Contrast, cost: Cost, word: str) -> Iterator[str]:
    """Yield the reasons why the side that lost may have lost unfairly."""
    loser, winner = contrast.sides[::-1] if word == HELPS else contrast.sides
    if not contrast.is_final and len({contrast.reach(x) for x in contrast.runs if not x.has_diverged}) > 1:
        yield "that is early, and the runs have not come equally far. Let them finish."
    if rates := contrast.choices[loser].untried():
        yield (
            f"{loser.label} has no result at the rate {rates[0]:g}, which may be its best. Train those runs."
        )
    ends = [max(map(_planned_tokens, contrast.chosen[side].values())) for side in (loser, winner)]
    decays = loser.example.settings.get("lr_decay_style", "constant") != "constant"
    if decays and ends[1] < SAME_LENGTH * ends[0]:
        yield f"{loser.label} has a longer schedule, and is read before its rate has decayed. Use one length."
    ratio = max(cost.least, 1) if word == HELPS else min(cost.surely, 1)
    if not cost.is_readable(ratio):
        yield "equal cost falls before the first validation, so that cost is not known. Validate more often."
    if word == HURTS:
        return
    with_unstable = contrast.paired(
        contrast.chosen[winner], contrast.choices[loser].chosen(with_unstable=True)
    )
    if not ((difference := contrast.loss_difference(pairs=with_unstable)) and difference.side == -1):
        yield "not against the baseline's best rate, at which one of its seeds diverged. Add seeds."
    if not (
        (bound := contrast.over_pairs(lambda *pair: _against_next_loss(contrast, *pair))) and bound.side == -1
    ):
        yield "the baseline was not validated near that many tokens. Validate both at the same tokens."


def _planned_tokens(run: Run) -> float:
    return float(run.tokens_at(run.last_step or run.step))


def _against_next_loss(contrast: Contrast, run: Run, base: Run) -> float | None:
    """A straight line between two validations lies above a falling curve, so take the baseline's next one."""
    tokens = contrast.points[base][0]
    is_near = np.any(np.abs(tokens / contrast.tokens - 1) <= 1 - SAME_LENGTH)
    own = contrast.loss(run)
    baseline = contrast.loss(base, None if is_near else tokens[tokens > contrast.tokens][0])
    return None if own is None or baseline is None else own - baseline


def _remarks(contrast: Contrast, cost: Cost) -> Iterator[str]:
    if contrast.baseline.name != NONE:
        yield f"Its baseline is {contrast.baseline.label}."
    if jump := contrast.jump():
        recovered = "all" if jump[1] >= 1 else f"{jump[1]:.0%}"
        yield (
            f"As the edit came in, the loss rose {jump[0]:.3f} above the baseline's; "
            f"it has recovered {recovered} of that."
        )
    if cost.is_unqualified:
        yield "The qualified overhead does not cover this arm."
    if cost.is_given and cost.ratio:
        yield f"Its step time is taken as {cost.ratio - 1:+.1%}, {cost.source}."
    elif contrast.pairs and cost.flaw:
        yield f"The step times are unusable: {cost.flaw}. Pass --overhead to count the cost."


def _seeds_needed(difference: Paired) -> int | None:
    """Count the seeds at which a difference and a spread of this size would most likely show."""
    seeds = len(difference.by_seed)
    spread = (difference.margin or 0) / quantile(seeds) * math.sqrt(seeds)
    counts = range(seeds + 1, MOST_SEEDS + 1)
    return next(
        (n for n in counts if (quantile(n) + _POWER) * spread < abs(difference.mean) * math.sqrt(n)), None
    )
