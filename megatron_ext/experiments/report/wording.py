"""Put verdicts, trends and decisions into words. Nothing is computed or decided here."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ...analysis.report.page import Card, Fact
from ...geometry.edit import NONE
from ...settings.definition import TOKENIZER, TRAINING_DATA, VALIDATION_DATA
from ..comparison.accounting import Account, Fault, Gap
from ..comparison.cost import Cost, Flaw, Source
from ..comparison.differences import FIRST_WEIGHTS, VALIDATION_SET
from ..comparison.paired import Paired
from ..comparison.study import Judged
from ..comparison.verdict import HELPS, HURTS, Reason, Why
from ..decision import WORTHWHILE, Action, Decision, Ground, Price, Step
from ..ladder.reach import FEWEST_SIZES, FURTHEST_REACH, NARROWEST_SPAN, Shortfall
from ..ladder.trend import UNCLEAR, NoFit, Trend
from ..runs import Run
from .numbers import counted, device_time, listing, loss_style, rounded, short_count, with_bounds, with_margin

_NAMES = {
    TRAINING_DATA: f"{TRAINING_DATA} (the training data)",
    VALIDATION_DATA: f"{VALIDATION_DATA} (the validation data)",
    TOKENIZER: f"{TOKENIZER} (the tokenizer)",
    VALIDATION_SET: f"{VALIDATION_SET} (the tokens that a validation reads)",
    FIRST_WEIGHTS: f"{FIRST_WEIGHTS} (the checkpoint that a run began from)",
}
_TONES = {Action.ADOPT: "good", Action.REJECT: "bad", Action.RUN_MORE: "open"}


# One arm at one size


def verdict_sentence(result: Judged) -> str:
    """Return the verdict with everything that it rests on."""
    return " ".join([_verdict(result), *_remarks(result), *_about_the_runs(result.account)])


def _verdict(result: Judged) -> str:
    label, verdict = result.arm.label, result.verdict
    if verdict.word == HELPS:
        return f"{label} helps{', also at equal cost' if verdict.by_cost else ''}: {_change(result)}."
    if verdict.word == HURTS:
        return f"{label} hurts{' at equal cost' if verdict.by_cost else ''}: {_change(result)}."
    assert verdict.reason
    found = f": {_change(result)}" if verdict.by_tokens else ""
    parts = f"We cannot tell whether {label} helps{found}.", *_reason(verdict.reason, result)
    return " ".join(filter(None, parts))


def _change(result: Judged) -> str:
    verdict, cost = result.verdict, result.cost
    assert verdict.by_tokens
    style = loss_style(verdict.by_tokens)
    text = (
        f"the {result.contrast.loss_name} changes by {with_margin(verdict.by_tokens, style)} at equal tokens"
    )
    if verdict.by_cost:
        bound = "" if cost.is_readable(cost.least) else "at best " if cost.least > 1 else "at worst "
        return f"{text}, and by {bound}{with_margin(verdict.by_cost, style)} at equal cost"
    if verdict.word == HURTS and verdict.by_tokens.side != 1 and (net := cost.difference(cost.surely)):
        slowdown = f"the slowdown of {cost.surely - 1:.0%} that every seed shows"
        return f"{text}, and by {with_margin(net, style)} after {slowdown}"
    return text


def _reason(reason: Reason, result: Judged) -> tuple[str, str]:
    """Return why the verdict is "cannot tell", and the remedy."""
    contrast, side = result.contrast, reason.arm.label if reason.arm else ""
    names = listing(_NAMES.get(name, name) for name in reason.settings) if reason.settings else ""
    ignore = " ".join(f"--ignore-setting {name}" for name in reason.settings)
    again = f"Train it again with the baseline's settings. If the difference is harmless, pass {ignore}."
    match reason.why:
        case Why.OTHER_SIZE:
            return (
                f"It has the size {contrast.arm.size}, and its baseline the size {contrast.baseline.size}.",
                f"Add the baseline's runs of the size {contrast.arm.size}.",
            )
        case Why.OTHER_TEXT:
            return (
                f"It was validated on different text than the baseline, because the runs differ in {names}.",
                again,
            )
        case Why.UNDECLARED:
            return f"It also differs from the baseline in {names}, which can change the loss.", again
        case Why.DIVERGED:
            where = " at every rate that has a result" if reason.arm and reason.arm.is_sweep else ""
            return f"A run of {side} diverged{where}.", "Try a lower learning rate."
        case Why.NO_PAIR:
            return (
                "No seed has a result in both the arm and the baseline.",
                "Train both with the same seeds.",
            )
        case Why.RAMP_NOT_OVER:
            assert reason.run
            return _ramp_not_over(reason.run, contrast.tokens), "Train longer, or shorten the ramp."
        case Why.EARLY:
            return (
                "That is an early result: some runs have trained for longer than others.",
                "Let them finish.",
            )
        case Why.UNTRIED_RATE:
            return (
                f"{side} has no result at the rate {reason.rate:g}, which may be its best.",
                "Train it at that rate.",
            )
        case Why.LONGER_SCHEDULE:
            return (
                f"{side} has a longer schedule, and is compared before its learning rate has decayed.",
                "Train both for the same number of tokens.",
            )
        case Why.COST_BEFORE_VALIDATION:
            return (
                "To compare at equal time, we need the slower arm's loss at an earlier step. It had not "
                "been validated by then.",
                "Train both with a smaller --eval-interval.",
            )
        case Why.UNSTABLE_BEST_RATE:
            return (
                "The baseline diverged in one seed at its best learning rate. This arm does not clearly "
                "beat the baseline at that rate."
            ), "Add seeds."
        case Why.BETWEEN_VALIDATIONS:
            return (
                "The baseline has no validation near that number of tokens.",
                "Train both so that they validate after the same tokens.",
            )
        case Why.ONE_SEED:
            return (
                "With one seed, a real difference cannot be separated from luck.",
                "Train at least 3 seeds.",
            )
        case Why.SLOWER:
            return "It was slower in every seed, by enough to cancel its gain.", ""
        case Why.COST_WITHIN_NOISE:
            return (
                "It seems slower by enough to cancel its gain, but the slowdown may be only timing noise."
            ), ""
        case Why.ONLY_FASTER:
            return (
                "Its only advantage is a shorter step time. That may be only timing noise.",
                "",
            )
        case Why.NOISE:
            seeds = result.verdict.seeds_needed
            advice = (
                f"It would take about {seeds} seeds to confirm a difference of this size."
                if seeds
                else "It would take an impractical number of seeds to show a difference this small."
            )
            return "The difference is within the noise between seeds.", advice


def _ramp_not_over(run: Run, tokens: float) -> str:
    assert run.ramp
    step = round(run.step_at(tokens))
    return (
        f"The edit was never fully {'removed' if run.edit.is_none else 'applied'}. At step {step} it was "
        f"{run.edit_at(step)}, and its ramp ends at step {run.ramp.after + run.ramp.steps + 1}."
    )


def _remarks(result: Judged) -> Iterator[str]:
    contrast, cost = result.contrast, result.cost
    if contrast.baseline.name != NONE:
        yield f"Its baseline is {contrast.baseline.label}."
    if jump := contrast.jump():
        recovered = "all" if jump[1] >= 1 else f"{jump[1]:.0%}"
        yield (
            f"When the edit was added, the loss rose {jump[0]:.3f} above the baseline's. Since then, the "
            f"run has closed {recovered} of that gap."
        )
    if cost.known.by_site and cost.source is Source.MEASURED:
        yield "The overhead that `dirgeo qualify` measured does not apply to this arm."
    if cost.source is not Source.MEASURED:
        yield f"Its step time is taken as {cost.least - 1:+.1%}, {_source(cost)}."
    elif contrast.pairs and cost.flaw:
        yield f"The step times are unusable: {_flaw(cost)}. Pass --overhead to count the cost."


def _source(cost: Cost) -> str:
    return f"as qualified on {cost.known.device}" if cost.source is Source.QUALIFIED else "as given"


def _flaw(cost: Cost) -> str:
    if cost.flaw is Flaw.SEEDS_DISAGREE and cost.measured:
        ratios = cost.measured.by_seed.values()
        return f"the seeds disagree, from {min(ratios) - 1:+.0%} to {max(ratios) - 1:+.0%}"
    if cost.flaw is Flaw.OTHER_HARDWARE:
        return "the runs of a pair were on different hardware"
    return "they vary too much within a run" if cost.flaw is Flaw.UNSTEADY else "none were logged"


def _about_the_runs(account: Account) -> Iterator[str]:
    """List every incomplete run. The verdict never shortens this list."""
    repeated = Counter(run.folder.name for run in account.runs)
    alike = defaultdict(list)
    for run in account.faults:
        alike[fault_phrase(run, account)].append(
            run.folder.name if repeated[run.folder.name] == 1 else run.folder
        )
    parts = [
        f"each of {listing(names)} {fault}" if len(names) > 1 else f"{names[0]} {fault}"
        for fault, names in alike.items()
    ]
    if parts := [*parts, *map(gap_phrase, account.gaps())]:
        seeds = counted(len(account.contrast.pairs), "paired seed")
        yield f"This verdict is based on {seeds}. Some runs are incomplete: {'; '.join(parts)}."
    if account.ignored:
        yield f"As requested, the verdict ignores that the runs differ in {listing(account.ignored)}."


def fault_phrase(run: Run, account: Account) -> str:
    """Say what is wrong with a run, in words that follow its name."""
    match account.faults[run]:
        case Fault.DIVERGED | Fault.UNFINISHED:
            return run.progress()
        case Fault.OVERFITTED:
            return "ends well above its own best validation loss, and may have overfitted"
        case Fault.NO_LOSS:
            return f"has no {account.contrast.loss_name}"
        case Fault.SHORTER:
            reach = account.contrast.reach(run)
            return f"ends at {reach:,.0f} tokens, where others reach {account.longest:,.0f}"


def gap_phrase(gap: Gap) -> str:
    rates = f"the rate {listing(f'{rate:g}' for rate in gap.rates)}" if gap.rates else ""
    seeds = f"seed {listing(gap.seeds)}" if gap.seeds else ""
    return f"{gap.arm.label} is missing {' at '.join(filter(None, (seeds, rates)))}"


# One arm over the sizes


def trend_sentence(trend: Trend) -> str:
    return " ".join([*_trend_findings(trend), *_trend_reservations(trend)])


def _trend_findings(trend: Trend) -> Iterator[str]:
    if trend.scaling is None:
        yield f"The ladder gives {trend.name} no compute multiplier and no forecast: {_no_forecast(trend)}."
        return
    meaning = "better" if trend.is_gain else "worse" if trend.is_loss else "not clearly better"
    yield (
        f"To reach the same loss, the baseline needs {with_bounds(trend.scaling.multiplier())} times as "
        f"much compute as {trend.name}, averaged over the sizes. So {trend.name} is {meaning}."
    )
    yield _direction("multiplier", trend.with_size, "with size")
    if not trend.is_loss:
        yield _direction("lead", trend.along_a_run, "in the second half of a run")
    if not trend.forecast:
        yield f"The ladder cannot support a forecast for {trend.target:.1e} FLOPs: {_no_forecast(trend)}."
        return
    multiplier, change = trend.forecast
    loss = (
        f", and the loss changes by {with_bounds(change, '+.3f')} at equal cost" if change.is_bounded else ""
    )
    yield (
        f"If the trend continues to {trend.target:.1e} FLOPs, the compute multiplier there is "
        f"{with_bounds(multiplier)}{loss}."
    )


def _direction(what: str, word: str, where: str) -> str:
    return (
        f"We cannot tell how its {what} changes {where}."
        if word == UNCLEAR
        else f"Its {what} {word} {where}."
    )


def _no_forecast(trend: Trend) -> str:
    match trend.no_forecast:
        case Shortfall() as found:
            return shortfall_phrase(found, min(trend.computes), max(trend.computes))
        case NoFit.ONE_SIZE:
            return "it needs results at two sizes of different compute"
        case NoFit.ONE_SEED:
            return "with one seed, a real difference cannot be separated from luck"
        case NoFit.FLAT_LAW:
            return "the baseline's loss barely falls with size, so no scaling law can be fitted"
    return "the interval is too wide to mean anything"


def shortfall_phrase(found: Shortfall, smallest: float, largest: float) -> str:
    match found:
        case Shortfall.FEW_SIZES:
            return f"it needs {FEWEST_SIZES} sizes"
        case Shortfall.NARROW_SPAN:
            return (
                f"its largest size has only {largest / smallest:.1f} times the compute of its smallest, "
                f"and needs {NARROWEST_SPAN} times"
            )
        case Shortfall.TOO_FAR:
            return (
                f"it reaches only to {FURTHEST_REACH * largest:.1e} FLOPs, "
                f"which is {FURTHEST_REACH} times its largest size"
            )
        case Shortfall.TOO_SMALL:
            return f"the target is below its smallest size, which has {smallest:.1e} FLOPs"


def _trend_reservations(trend: Trend) -> Iterator[str]:
    if trend.left_out:
        yield f"It leaves out {listing(trend.left_out)}, where the comparison is not finished or not fair."
    if trend.untimed:
        yield (
            f"The step times at {listing(trend.untimed)} are unusable, so every size is charged the highest "
            f"measured overhead, which is {trend.rungs[0].time_ratio - 1:+.1%}. Pass the true cost as "
            "--overhead."
        )
    if broken := [run.folder.name for result in trend.results.values() for run in result.account.faults]:
        yield f"These runs are incomplete: {listing(broken)}."


# The decision


def decision_card(decision: Decision, colour: str = "") -> Card:
    heading = {
        Action.ADOPT: f"Adopt {decision.name}",
        Action.REJECT: f"Reject {decision.name}",
        Action.RUN_MORE: f"Run more before you decide on {decision.name}",
    }[decision.action]
    price = _price(decision.next.price, decision.result)
    following = f"{_next(decision)} {price}".rstrip()
    return Card(heading, _ground(decision), [*_facts(decision)], following, _TONES[decision.action], colour)


def _ground(decision: Decision) -> str:
    result, verdict = decision.result, decision.result.verdict
    baseline = f"the baseline ({result.contrast.baseline.label})"
    at_size = f"At the size {_size(decision)}: " if decision.trend else ""
    match decision.ground:
        case Ground.LADDER:
            return _ground_of_a_ladder(decision)
        case Ground.INCOMPLETE:
            results = decision.trend.results.values() if decision.trend else [result]
            runs = {run for each in results for run in each.account.runs}
            running = sum(run.is_running for run in runs)
            early = " The figures below are preliminary." if verdict.by_tokens else ""
            state = f", and {running} of them {'is' if running == 1 else 'are'} running" if running else ""
            return f"{decision.next.price.runs} of {len(runs)} runs have not finished{state}.{early}"
        case Ground.TIE:
            return f"It ties with {baseline}. Any gain at equal cost is below {WORTHWHILE:.1%} of the loss."
        case Ground.UNKNOWN_COST:
            return f"{at_size}It lowers the loss, but its cost is not known."
        case Ground.RATE_AT_THE_EDGE:
            side, lead = ("the baseline's", "wins") if verdict.word == HELPS else ("its own", "loses")
            return f"{at_size}It {lead}, but {side} best learning rate is at the edge of the sweep."
    if verdict.reason:
        return at_size + _reason(verdict.reason, result)[0]
    if verdict.word == HELPS and not result.cost.ratio:
        return f"It reaches a lower loss than {baseline} at this size, even at the worst measured slowdown."
    if verdict.word == HELPS:
        return f"It reaches a lower loss than {baseline} in the same time, at this size."
    if verdict.by_tokens and verdict.by_tokens.side == 1:
        return f"It ends with a higher loss than {baseline}."
    return f"It is slower than {baseline}, and has a higher loss after the same time."


def _ground_of_a_ladder(decision: Decision) -> str:
    trend = decision.trend
    assert trend
    target = f"{trend.target:.1e} FLOPs"
    if decision.action is Action.ADOPT:
        return (
            f"The ladder forecasts that it saves compute at {target}, even with its extra step time counted."
        )
    if decision.action is Action.REJECT:
        if trend.forecast and trend.forecast[0].high < 1:
            return f"The ladder forecasts that it wastes compute at {target}."
        return "It is not worth its cost at the trained sizes, and shows no sign of improving with size."
    so_far = "It saves compute at the trained sizes. " if trend.is_gain else ""
    if trend.forecast:
        return (
            f"{so_far}The forecast for {target} is too uncertain to say whether it saves or wastes compute."
        )
    return f"{so_far}The ladder gives no forecast for {target}: {_no_forecast(trend)}."


def _size(decision: Decision) -> str:
    assert decision.trend
    return next(name for name, result in decision.trend.results.items() if result is decision.result)


def _compute(decision: Decision) -> float:
    assert decision.trend
    return next(size.compute for size in decision.trend.all_sizes if size.name == _size(decision))


def _facts(decision: Decision) -> Iterator[Fact]:
    result, trend = decision.result, decision.trend
    verdict, cost = result.verdict, result.cost
    if trend and (trend.forecast or trend.scaling):
        found = trend.forecast[0] if trend.forecast else trend.scaling.multiplier()  # type: ignore[union-attr]
        where = f"at {trend.target:.1e} FLOPs" if trend.forecast else "over the sizes"
        yield Fact(
            f"Worth in compute {where}", f"{found.value:.2f}×", f"{found.low:.2f}× to {found.high:.2f}×"
        )
    if not verdict.by_tokens:
        return
    at_size = f" at {_compute(decision):.1e} FLOPs" if trend else ""
    yield _loss_fact(f"Loss change{at_size}", verdict.by_tokens)
    if cost.source is not Source.MEASURED:
        yield Fact("Cost in step time", f"{cost.least - 1:+.1%}", _source(cost))
    elif cost.measured and not cost.flaw:
        low, high = cost.measured.bounds
        bounds = (
            "one seed, no interval" if cost.measured.margin is None else f"{low - 1:+.1%} to {high - 1:+.1%}"
        )
        # The verdict counts a median, which one slow run does not move. The interval is that of the mean.
        counted, mean = (f"{ratio - 1:+.1%}" for ratio in (cost.least, cost.measured.mean))
        yield Fact("Cost in step time", counted, bounds if counted == mean else f"mean {mean}, {bounds}")
    else:
        yield Fact("Cost in step time", "unknown", f"step times: {_flaw(cost)}")
    if verdict.by_cost and cost.is_readable(cost.least) and not trend:
        yield _loss_fact("Loss change at equal cost", verdict.by_cost)
    won, pairs = decision.pairs_won
    yield Fact("Pairs won", f"{won} of {pairs}", "over all sizes" if trend else "at equal tokens")


def _loss_fact(label: str, change: Paired) -> Fact:
    style, (low, high) = loss_style(change), change.bounds
    bounds = "one seed, no interval" if change.margin is None else f"{low:{style}} to {high:{style}}"
    return Fact(label, f"{change.mean:{style}}", bounds)


def _next(decision: Decision) -> str:
    following, result = decision.next, decision.result
    reason = result.verdict.reason
    is_planned = any(run.entry for run in result.account.runs)
    match following.step:
        case Step.NOTHING:
            return "No further experiment is needed."
        case Step.WAIT:
            return "Let the runs finish, and compare them again."
        case Step.FINISH:
            return "Run the same `dirgeo ab` command again." if is_planned else "Resume the unfinished runs."
        case Step.SEEDS:
            flag = f", with --seeds {following.seeds}" if is_planned else ""
            return f"Train {following.seeds} seeds in all{flag}."
        case Step.RATE if following.rate:
            who = (
                reason.arm.label if reason and reason.arm and reason.why is Why.UNTRIED_RATE else "both arms"
            )
            return f"Train {who} at the learning rate {following.rate:g}."
        case Step.COST:
            return (
                "Measure its step time with `dirgeo qualify`, which takes minutes on one GPU. That writes "
                "qualify.json. Then compare again, and pass that file to --overhead."
            )
        case Step.SIZES:
            factors = listing(f"{rounded(factor)}×" for factor in following.sizes)
            sizes = "a size" if len(following.sizes) == 1 else "sizes"
            if decision.trend:
                return f"Add {sizes} with {factors} the compute of the largest."
            return f"To forecast its gain in a larger model, add {sizes} with {factors} this compute."
    return _reason(reason, result)[1] if reason else "Train both arms to their last step."


def _price(price: Price, result: Judged) -> str:
    if not price.runs:
        return ""
    parts = [counted(price.runs, "run")]
    if price.tokens:
        parts.append(f"{short_count(price.tokens)} tokens")
    if price.device_hours:
        on_cpu = any(run.hardware.get("device") == "CPU" for run in result.account.runs)
        parts.append(f"about {device_time(price.device_hours, 'CPU' if on_cpu else 'GPU')}")
    return f"Price: {listing(parts)}."
