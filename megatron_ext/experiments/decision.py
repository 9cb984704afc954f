"""Decide what to do with each arm, and find the next experiment and its price."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

import numpy as np

from .comparison.cost import token_times
from .comparison.study import Judged, Study
from .comparison.verdict import HELPS, HURTS, USUAL_SEEDS, Why, seeds_to_show
from .ladder.reach import STEP, Shortfall, sizes_to_add
from .ladder.trend import GROWS, NoFit, Trend
from .runs import Run

WORTHWHILE = 0.001
"""A gain below this share of the loss is not worth a change. It is about what 2% more compute gives."""
MOST_SEEDS_ADVISED = 30


class Action(StrEnum):
    ADOPT = "adopt"
    RUN_MORE = "run more"
    REJECT = "reject"


class Ground(Enum):
    """What a decision rests on."""

    VERDICT = auto()
    TIE = auto()
    INCOMPLETE = auto()
    UNKNOWN_COST = auto()
    RATE_AT_THE_EDGE = auto()
    LADDER = auto()


class Step(StrEnum):
    """The kind of the next experiment."""

    NOTHING = "nothing"
    WAIT = "wait"
    FINISH = "finish"
    SEEDS = "more seeds"
    RATE = "another rate"
    COST = "measure the cost"
    SIZES = "more sizes"
    REPEAT = "repeat fairly"


@dataclass(frozen=True)
class Price:
    runs: int = 0
    tokens: float = 0
    device_hours: float | None = 0
    """None if no step was timed."""

    def __add__(self, other: "Price") -> "Price":
        own, others = self.device_hours, other.device_hours
        hours = None if own is None or others is None else own + others
        return Price(self.runs + other.runs, self.tokens + other.tokens, hours)


@dataclass(frozen=True)
class Next:
    step: Step
    price: Price = field(default_factory=Price)
    seeds: int | None = None
    """The total number of seeds, including those that were already trained."""
    rate: float | None = None
    sizes: Sequence[float] = ()
    """The compute of each size to add, as a multiple of the compute of the largest size."""


@dataclass(frozen=True)
class Decision:
    name: str
    action: Action
    ground: Ground
    result: Judged
    """In a ladder, the result at the size that the decision is about, or else at the largest size."""
    next: Next
    trend: Trend | None = None

    @property
    def pairs_won(self) -> tuple[int, int]:
        """Count the pairs in which the arm has the lower loss at equal tokens, and all pairs."""
        results = self.trend.results.values() if self.trend else [self.result]
        gaps = [gap for x in results if x.verdict.by_tokens for gap in x.verdict.by_tokens.by_seed.values()]
        return sum(gap < 0 for gap in gaps), len(gaps)


def decisions_of(study: Study, trends: Sequence[Trend]) -> list[Decision]:
    """Return one decision for each arm, over all its sizes. The best arm comes first."""
    decisions = [*map(_over_sizes, trends)] if trends else [*map(_at_one_size, study.judged)]

    def rank(decision: Decision) -> tuple[int, float]:
        verdict = decision.result.verdict
        net = verdict.by_cost or verdict.by_tokens
        return list(Action).index(decision.action), net.mean if net else math.inf

    return sorted(decisions, key=rank)


def _at_one_size(result: Judged) -> Decision:
    action, ground, following = _weigh(result)
    return Decision(result.arm.label, action, ground, result, following)


def _weigh(result: Judged) -> tuple[Action, Ground, Next]:
    contrast, verdict = result.contrast, result.verdict
    why = verdict.reason and verdict.reason.why
    # Finishing cannot fix runs that were set up differently.
    if result.account.unfinished and why not in (Why.UNDECLARED, Why.OTHER_TEXT):
        return Action.RUN_MORE, Ground.INCOMPLETE, _finish([result])
    if not verdict.is_fair:
        return Action.RUN_MORE, Ground.VERDICT, _make_fair(result)
    if verdict.word in (HELPS, HURTS):
        loser = contrast.baseline if verdict.word == HELPS else contrast.arm
        if rate := contrast.choices[loser].beyond_the_edge():
            price = _price(result, 2 * len(contrast.pairs))
            return Action.RUN_MORE, Ground.RATE_AT_THE_EDGE, Next(Step.RATE, price, rate=rate)
        if verdict.word == HURTS:
            return Action.REJECT, Ground.VERDICT, Next(Step.NOTHING)
        if not _outlasts_any_cost(result):
            return Action.RUN_MORE, Ground.UNKNOWN_COST, Next(Step.COST)
        return Action.ADOPT, Ground.VERDICT, _add_sizes(result, [1 / STEP, STEP])
    if why is Why.ONE_SEED:
        return Action.RUN_MORE, Ground.VERDICT, _add_seeds([result], USUAL_SEEDS)
    net, loss = verdict.by_cost or verdict.by_tokens, contrast.mean_loss(contrast.baseline)
    assert net and loss
    worthwhile = WORTHWHILE * loss.mean
    if net.bounds[0] > -worthwhile and why is not Why.COST_WITHIN_NOISE:
        return Action.REJECT, Ground.TIE, Next(Step.NOTHING)
    if why is not Why.NOISE:
        return Action.RUN_MORE, Ground.VERDICT, Next(Step.COST)
    # More seeds either show the difference, or rule out a gain that is worth having.
    counts = verdict.seeds_needed, seeds_to_show(net, max(net.mean + worthwhile, 0))
    seeds = min([MOST_SEEDS_ADVISED, *filter(None, counts)])
    return Action.RUN_MORE, Ground.VERDICT, _add_seeds([result], max(seeds, len(contrast.pairs) + 1))


def _outlasts_any_cost(result: Judged) -> bool:
    """Return whether the gain remains after the cost is counted.

    If the step times are unusable, the cost is the worst slowdown that any seed showed.
    """
    cost = result.cost
    if cost.ratio:
        return True
    worst = max(1, *cost.measured.by_seed.values()) if cost.measured else None
    net = cost.difference(worst) if worst and cost.is_readable(worst) else None
    return net is not None and net.side == -1


def _make_fair(result: Judged) -> Next:
    reason, seeds = result.verdict.reason, len(result.contrast.pairs) or USUAL_SEEDS
    if reason and reason.why is Why.DIVERGED:
        return Next(Step.RATE, _price(result, 2 * seeds), rate=reason.rate and reason.rate / 2)
    if reason and reason.why is Why.UNTRIED_RATE:
        return Next(Step.RATE, _price(result, seeds), rate=reason.rate)
    if reason and reason.why is Why.UNSTABLE_BEST_RATE:
        return _add_seeds([result], seeds + USUAL_SEEDS)
    needs_both = reason and reason.why in (Why.COST_BEFORE_VALIDATION, Why.BETWEEN_VALIDATIONS)
    return Next(Step.REPEAT, _price(result, 2 * seeds if needs_both else seeds))


def _over_sizes(trend: Trend) -> Decision:
    results = list(trend.results.values())
    usable = [trend.results[size.name] for size in trend.sizes]
    largest = (usable or [x for x in results if x.contrast.pairs] or results)[-1]

    def decided(action: Action, following: Next, ground: Ground = Ground.LADDER) -> Decision:
        return Decision(trend.name, action, ground, largest, following, trend)

    if any(result.account.unfinished for result in results):
        return decided(Action.RUN_MORE, _finish(results), Ground.INCOMPLETE)
    own = [_at_one_size(result) for result in results]
    if trend.forecast and trend.forecast[0].high < 1:
        return decided(Action.REJECT, Next(Step.NOTHING))
    if (trend.is_loss or all(x.action is Action.REJECT for x in own)) and trend.with_size != GROWS:
        return decided(Action.REJECT, Next(Step.NOTHING))
    # A size that is unfair, untuned or untimed must be fixed before the ladder grows.
    for each in reversed(own):
        if not each.result.verdict.is_fair or each.ground in (Ground.RATE_AT_THE_EDGE, Ground.UNKNOWN_COST):
            return Decision(trend.name, Action.RUN_MORE, each.ground, each.result, each.next, trend)
    if trend.forecast and trend.forecast[0].low > 1:
        return decided(Action.ADOPT, Next(Step.NOTHING))
    if trend.no_forecast is NoFit.ONE_SEED:
        return decided(Action.RUN_MORE, _add_seeds(results, USUAL_SEEDS))
    is_short = isinstance(trend.no_forecast, Shortfall) or trend.no_forecast is NoFit.ONE_SIZE
    added = [x / trend.computes[-1] for x in sizes_to_add(trend.computes, trend.target)] if is_short else []
    return decided(Action.RUN_MORE, _add_sizes(largest, added or [STEP]))


def _finish(results: Iterable[Judged]) -> Next:
    left = {run: result for result in results for run in result.account.unfinished}
    price = sum((_price_of_the_rest(run, result) for run, result in left.items()), Price())
    return Next(Step.WAIT if any(run.is_running for run in left) else Step.FINISH, price)


def _add_seeds(results: Iterable[Judged], seeds: int) -> Next:
    def runs(result: Judged) -> int:
        per_seed = sum(len(side.by_rate) for side in result.contrast.sides)
        return per_seed * max(seeds - len(result.contrast.pairs), 0)

    return Next(Step.SEEDS, sum((_price(x, runs(x)) for x in results), Price()), seeds=seeds)


def _add_sizes(result: Judged, factors: Sequence[float]) -> Next:
    seeds = min(max(len(result.contrast.pairs), 2), USUAL_SEEDS)
    price = sum((_price(result, 2 * seeds, factor) for factor in factors), Price())
    return Next(Step.SIZES, price, seeds=seeds, sizes=factors)


def _price(result: Judged, runs: int, factor: float = 1) -> Price:
    """Price runs of the baseline's size. With `factor` times the compute, model and data grow equally."""
    tokens, hours = _length(result), _hours_a_token(result)
    return Price(runs, runs * tokens * math.sqrt(factor), hours and runs * tokens * hours * factor)


def _price_of_the_rest(run: Run, result: Judged) -> Price:
    if run.has_trained and run.last_step:
        tokens = max(float(run.tokens_at(run.last_step) - run.tokens_at(run.step)), 0)
    else:
        tokens = (run.entry and run.entry.tokens) or _length(result)
    hours = _hours_a_token(result)
    return Price(1, tokens, hours and tokens * hours)


def _length(result: Judged) -> float:
    """Count the tokens that one of these runs trains on, or return 0 if none has begun."""
    run = next((run for run in result.contrast.runs if run.has_trained), None)
    return float(run.tokens_at(run.last_step or run.step) - run.tokens_at(run.origin.step)) if run else 0


def _hours_a_token(result: Judged) -> float | None:
    times = np.concatenate([token_times(run)[1] for run in result.contrast.runs])
    return float(np.median(times)) / 3600 if len(times) else None
