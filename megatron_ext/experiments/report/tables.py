"""Make the tables of a comparison: the summary, the learning rates, the zero-shot scores and the runs."""

import math
from collections.abc import Sequence

from ...analysis.evaluation.results import CONFIDENCE, MEAN
from ...analysis.report.page import Table
from ..comparison.cost import Source
from ..comparison.paired import Contrast, Paired
from ..comparison.study import ArmResult, Judged, Study
from .numbers import with_margin

_WIDEST_SHARE = 0.5
"""A share of the tokens is not shown if its margin is larger than this."""


def summary_table(families: Sequence[Sequence[ArmResult]]) -> Table:
    """Make the summary table.

    Each row has its own figures for the baseline, since two arms may be paired on different seeds.
    """
    results = _with_a_row(families)
    loss_name = results[0].contrast.loss_name
    rows = [
        {"arm": x.arm.label, "seeds": str(len(x.runs)), loss_name: _loss(x.loss()), **_comparison(x)}
        for x in results
    ]
    horizons = {x.contrast.tokens for x in results if x.runs}
    when = f"After {horizons.pop():,.0f} tokens" if len(horizons) == 1 else "At the end of training"
    caption = f"{when}, paired by seed. A lower loss is better, and ± is the {CONFIDENCE:.0%} interval."
    return filled_table(rows, caption)


def _with_a_row(families: Sequence[Sequence[ArmResult]]) -> list[ArmResult]:
    """Return the results that get a row: the arms, and any baseline that has no arm.

    A family is a baseline and its arms.
    """
    return [result for family in families for result in family[1:] or family]


def filled_table(rows: Sequence[dict[str, str]], caption: str, folded: bool = False) -> Table:
    """Make a table of the columns that have a value in some row."""
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    return Table(columns, [[row.get(name, "") for name in columns] for row in rows], caption, folded)


def _loss(loss: Paired | None) -> str:
    return f"{loss.mean:.4f}" if loss else ""


def _comparison(result: ArmResult) -> dict[str, str]:
    score, change, margins, style = _scores(result, MEAN)
    widest = max((margin for margin in margins if margin is not None), default=None)
    scores = {
        "zero-shot": score,
        "score change": change if widest is None else f"{change} ± {widest:{style}}",
    }
    contrast = result.contrast
    if not (isinstance(result, Judged) and (difference := contrast.loss_difference())):
        return scores
    cost, by_cost = result.cost, result.cost.difference()
    return {
        "baseline's loss": _loss(contrast.mean_loss(contrast.baseline)),
        "loss change": with_margin(difference, "+.4f"),
        "at equal cost": with_margin(by_cost, "+.4f") if by_cost and cost.is_readable(cost.least) else "",
        "tokens to match": _tokens_to_match(contrast),
        "step time": _step_time(result),
        **scores,
    }


def _tokens_to_match(contrast: Contrast) -> str:
    if not (share := contrast.tokens_to_match()):
        return "not reached"
    if contrast.matches_before_validation:
        return f"at most {share.mean:.0%}"
    return "" if (share.margin or 0) > _WIDEST_SHARE else with_margin(share, ".0%")


def _step_time(result: Judged) -> str:
    cost = result.cost
    if cost.source is not Source.MEASURED:
        return f"{cost.least - 1:+.1%} ({cost.source.name.lower()})"
    return with_margin(cost.measured, "+.1%", offset=-1) if cost.measured and not cost.flaw else "unusable"


def rates_table(results: Sequence[ArmResult]) -> Table:
    rates = sorted({rate for result in results for rate in result.arm.by_rate})
    rows = []
    for result in results:
        choice, untuned = result.contrast.choices[result.arm], result.difference_at_baselines_rate()
        cells = {rate: _loss_at_a_rate(choice.mean_loss(rate)) for rate in result.arm.by_rate}
        rows.append(
            {
                "arm": result.arm.label,
                **{f"rate {rate:g}": cells.get(rate, "") for rate in rates},
                "best rate": "" if (best := choice.best()) is None else f"{best:g}",
                "loss change at the baseline's rate": with_margin(untuned, "+.4f") if untuned else "",
            }
        )
    caption = (
        f"The mean {results[0].contrast.loss_name} at each peak learning rate. In the rest of this report, "
        "each seed uses the rate that was best on the other seeds. Choosing a rate therefore does not bias "
        "the result."
    )
    return filled_table(rows, caption)


def _loss_at_a_rate(loss: float | None) -> str:
    return "no result" if loss is None else f"{loss:.4f}" if math.isfinite(loss) else "diverged"


def zero_shot_table(families: Sequence[Sequence[ArmResult]]) -> Table:
    results = _with_a_row(families)
    names = list(dict.fromkeys(name for result in results for name in result.contrast.zero_shot_names))
    rows = []
    for name in names[:1] if names[1:] == [MEAN] else names:  # the mean of one task would repeat it
        for result in results:
            score, change, margins, style = _scores(result, name)
            base = result.against and result.against.zero_shot(result.against.baseline, name)
            over_seeds, over_examples = ("" if x is None else f"{x:{style}}" for x in margins)
            rows.append(
                {
                    "task": name,
                    "arm": result.arm.label,
                    "score": score,
                    "baseline's score": f"{base.mean:{style}}" if base else "",
                    "score change": change,
                    "± over seeds": over_seeds,
                    "± over examples": over_examples,
                }
            )
    caption = (
        "Scores vary with the seed, and also with the choice of examples. A real gain is larger than both "
        "intervals."
    )
    return filled_table(rows, caption)


def _scores(result: ArmResult, name: str) -> tuple[str, str, list[float | None], str]:
    """Return the cells of the score and its change, the margins over seeds and examples, and their format."""
    score, against = result.contrast.zero_shot(result.arm, name), result.against
    change = against.zero_shot_difference(name) if against else None
    style = ".1%" if score is None or 0 <= score.mean <= 1 else ".2f"
    margins = [change.margin if change else None, against.zero_shot_example_margin(name) if against else None]
    cells = f"{score.mean:{style}}" if score else "", f"{change.mean:+{style}}" if change else ""
    return *cells, margins, style


def runs_table(study: Study) -> Table:
    compared = {run for x in study.results for runs in x.contrast.compared.values() for run in runs.values()}
    rows = [
        {
            "folder": str(run.folder),
            "arm": result.arm.label,
            "seed": str(run.seed),
            "rate": f"{run.rate:g}" if run.rate else "",
            "state": run.progress().removeprefix("is ").removeprefix("has "),
            "compared": "yes" if run in compared else "no",
            result.contrast.loss_name: "" if (loss := result.contrast.loss(run)) is None else f"{loss:.4f}",
        }
        for result in study.results
        for run in result.arm.runs
    ]
    rows += [
        {"folder": str(run.folder), "state": "trained no step", "compared": "no"} for run in study.unknown
    ]
    return filled_table(rows, f"Every run that was planned or found ({len(rows)})", folded=True)
