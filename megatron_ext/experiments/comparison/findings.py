"""Turn a study into the tables, figures and JSON of its report."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ...analysis.evaluation.results import CONFIDENCE, MEAN
from ...analysis.report.findings import PAGE, RESULTS, Findings
from ...analysis.report.page import Block, Picture, Section, Table
from ...analysis.report.plots import paper_style
from ...files import FolderKind
from ..ladder.section import EXPLANATION, ladder_data, ladder_picture, ladder_table
from ..ladder.trend import Target, sizes_of, trends_of
from . import background
from .figures import geometry_figure, geometry_over_training, loss_figure, rates_figure
from .health import health_of, health_table
from .paired import Contrast, Paired
from .probed import probe_blocks, probe_data
from .study import ArmResult, Study

PLOT = "loss.png"
COMPARISON = FolderKind.holding_only("a comparison", PAGE, PLOT, RESULTS)


def findings_of(study: Study, remarks: Sequence[str] = (), target: Target | None = None) -> Findings:
    """`remarks` are what the caller knows of these runs and a reader should. `target` is a ladder's."""
    results, warnings, sizes = study.results, study.warnings(), sizes_of(study)
    trends = trends_of(sizes, target or Target())
    if target and not sizes:
        warnings.append("--target needs a ladder: runs of several sizes on the same data.")
    headlines = [trend.sentence() for trend in trends]
    headlines += [*(result.verdict.sentence for result in results if result.verdict), *remarks]
    summary, health = _summary_table(results), [health_of(result) for result in results]
    ladder = [ladder_table(sizes, trends)] if trends else []
    rates = [_rates_table(results)] if any(result.arm.is_sweep for result in results) else []
    shown = ["loss" if name.endswith(" loss") else name for name in summary.columns]
    glossary = [(name, text) for name, text in background.COLUMNS.items() if name in (*shown, "±")]
    # Each baseline is drawn with its own arms, since sizes lie too far apart to share an axis.
    families = [[x.baseline, *x.results] for x in sizes] or study.families
    with paper_style():
        losses = [Picture(loss_figure(x), background.LOSS_PICTURE) for x in families]
        swept = (x for x in families if any(result.arm.is_sweep for result in x))
        rate_pictures = [Picture(rates_figure(x), background.RATES_PICTURE) for x in swept]
        geometry = [Picture(x, background.GEOMETRY_PICTURE) for x in map(geometry_figure, families) if x]
    scaling = [ladder_picture(sizes, trends)] if trends else []
    blocks: dict[str, Sequence[Block]] = {
        "Verdict": headlines,
        "Over the sizes": [*scaling, *ladder, EXPLANATION] if trends else [],
        "Result": [summary, Table(["column", "meaning"], glossary), background.VERDICTS],
        "Warnings": warnings,
        "What was compared": background.what_was_compared(results, families),
        "Loss": losses,
        "Learning rates": [*rates, *rate_pictures],
        "Stability and cost": [health_table(results, health)],
        "Context and rounded weights": [block for x in families for block in probe_blocks(x)],
        "Geometry over training": geometry,
        "Zero-shot scores": [table] if (table := _zero_shot_table(results)).rows else [],
        "Runs": [_runs_table(study)],
    }
    first = results[0].contrast
    data = {
        "loss": first.loss_name,
        "step": first.step(first.baseline),
        "confidence": CONFIDENCE,
        "arms": [_arm_data(x, bool(rates)) | {"health": own} for x, own in zip(results, health, strict=True)],
        **ladder_data(sizes, trends),
        "warnings": warnings,
        "remarks": list(remarks),
    }
    sections = [Section(title, content) for title, content in blocks.items() if content]
    findings = Findings(
        "comparison", data, summary, sections, {"loss": [*scaling, *losses][0]}, ["png"], warnings
    )
    return replace(
        findings, title="dirgeo A/B comparison", headlines=headlines, more_tables=[*ladder, *rates]
    )


def _summary_table(results: Sequence[ArmResult]) -> Table:
    first = results[0].contrast
    columns = [
        "arm",
        "seeds",
        first.loss_name,
        "loss change",
        "at equal cost",
        "tokens to match",
        "step time",
    ]
    rows = []
    for result in results:
        loss, against, cost = result.loss(), result.against, result.cost
        row = [result.arm.label, str(len(result.runs)), f"{loss.mean:.4f}" if loss else "", "", "", "", ""]
        if against and cost and (difference := against.loss_difference()):
            by_cost = cost.difference()
            row[3:] = [
                difference.shown("+.4f"),
                by_cost.shown("+.4f") if by_cost and cost.is_readable(cost.least) else "n/a",
                _tokens_to_match(against),
                _step_time(result),
            ]
        rows.append(row)
    if any(result.contrast.zero_shot(result.arm) for result in results):
        columns += ["zero-shot", "score change"]
        for row, result in zip(rows, results, strict=True):
            score, change, margins, style = _scores(result, MEAN)
            widest = max((margin for margin in margins if margin is not None), default=None)
            row += [score, change if widest is None else f"{change} ± {widest:{style}}"]
    horizons = {f"{x.contrast.tokens:,.0f}": None for x in results if x.runs}
    caption = (
        f"After {' or '.join(horizons) or 'no'} tokens, paired by seed. A lower loss is better, and ± is the "
        f"{CONFIDENCE:.0%} confidence interval."
    )
    return Table(columns, rows, caption)


def _tokens_to_match(contrast: Contrast) -> str:
    if not (share := contrast.tokens_to_match()):
        return "not reached"
    return f"at most {share.mean:.0%}" if contrast.matches_before_validation else share.shown(".0%")


def _step_time(result: ArmResult) -> str:
    cost = result.cost
    assert cost
    if cost.is_given and cost.ratio:
        return f"{cost.ratio - 1:+.1%} (given)"
    return cost.measured.shown("+.1%", offset=-1) if cost.measured and not cost.flaw else "unusable"


def _stored(paired: Paired | None) -> dict[str, Any] | None:
    return None if paired is None else asdict(paired)


def _arm_data(result: ArmResult, has_rates: bool) -> dict[str, Any]:
    arm, contrast, against, cost, verdict = (
        result.arm,
        result.contrast,
        result.against,
        result.cost,
        result.verdict,
    )
    choice, step = contrast.choices[arm], contrast.step(arm)
    jump = against and against.jump()
    rates = {
        "best": choice.best(),
        "losses": {f"{rate:g}": choice.mean_loss(rate) for rate in arm.by_rate},
        "difference_at_baselines_rate": _stored(result.difference_at_baselines_rate()),
    }
    return {
        "label": arm.label,
        "baseline": arm.baseline and arm.baseline.label,
        "edit": (arm.example.edit_at(step) if arm.example.ramp and step else arm.edit).to_dict(),
        "step": step,
        "tokens": contrast.tokens,
        "runs": {seed: str(run.folder) for seed, run in result.runs.items()},
        "progress": {str(run.folder): run.progress() for run in arm.runs},
        "loss": _stored(result.loss()),
        "loss_difference": _stored(against.loss_difference() if against else None),
        "equal_cost_difference": _stored(
            cost.difference() if cost and cost.is_readable(cost.least) else None
        ),
        "tokens_to_match": _stored(against.tokens_to_match() if against else None),
        "tokens_to_match_is_bound": against and against.matches_before_validation,
        "step_time_ratio": _stored(cost.measured if cost else None),
        "step_time_ratio_used": cost and cost.ratio,
        "jump": jump and {"loss": jump[0], "recovered": jump[1]},
        "zero_shot": {
            name: {
                "score": _stored(contrast.zero_shot(arm, name)),
                "difference": _stored(against.zero_shot_difference(name) if against else None),
                "example_margin": against and against.zero_shot_example_margin(name),
            }
            for name in contrast.zero_shot_names
        },
        "loss_curve": {step: loss.mean for step, x in result.steps.items() if (loss := result.loss(x))},
        "probe": probe_data(result),
        "geometry": geometry_over_training(result),
        "verdict": verdict and verdict.word,
        "verdict_sentence": verdict and verdict.sentence,
        "seeds_needed": verdict and verdict.seeds_needed,
        "rates": rates if has_rates else None,
    }


def _rates_table(results: Sequence[ArmResult]) -> Table:
    rates = sorted({rate for result in results for rate in result.arm.by_rate})
    rows = []
    for result in results:
        choice, untuned = result.contrast.choices[result.arm], result.difference_at_baselines_rate()
        cells = {
            rate: "no result" if loss is None else f"{loss:.4f}" if math.isfinite(loss) else "diverged"
            for rate in result.arm.by_rate
            for loss in [choice.mean_loss(rate)]
        }
        best = "" if (rate := choice.best()) is None else f"{rate:g}"
        rows.append(
            [
                result.arm.label,
                *(cells.get(x, "") for x in rates),
                best,
                untuned.shown("+.4f") if untuned else "",
            ]
        )
    columns = [
        "arm",
        *(f"rate {rate:g}" for rate in rates),
        "best rate",
        "loss change at the baseline's rate",
    ]
    caption = (
        f"The mean {results[0].contrast.loss_name} at each peak learning rate. "
        "Everywhere else, a seed is taken "
        "at the rate that is best for the other seeds, so that the choice does not bias the interval."
    )
    return Table(columns, rows, caption)


def _zero_shot_table(results: Sequence[ArmResult]) -> Table:
    names = list(dict.fromkeys(name for result in results for name in result.contrast.zero_shot_names))
    rows = []
    for name in names[:1] if names[1:] == [MEAN] else names:  # the mean of one task would repeat it
        for result in results:
            score, change, margins, style = _scores(result, name)
            rows.append(
                [
                    name,
                    result.arm.label,
                    score,
                    change,
                    *("" if m is None else f"{m:{style}}" for m in margins),
                ]
            )
    caption = "The luck of a seed and the choice of examples are separate errors. A real gain exceeds both."
    return Table(["task", "arm", "score", "score change", "± over seeds", "± over examples"], rows, caption)


def _scores(result: ArmResult, name: str) -> tuple[str, str, list[float | None], str]:
    """The cells of the score and its change, the margins over seeds and examples, and their format."""
    score, against = result.contrast.zero_shot(result.arm, name), result.against
    change = against.zero_shot_difference(name) if against else None
    style = ".1%" if score is None or 0 <= score.mean <= 1 else ".2f"
    margins = [change.margin if change else None, against.zero_shot_example_margin(name) if against else None]
    cells = f"{score.mean:{style}}" if score else "", f"{change.mean:+{style}}" if change else ""
    return *cells, margins, style


def _runs_table(study: Study) -> Table:
    rows: list[list[object]] = []
    for result in study.results:
        for run in result.arm.runs:
            loss = result.contrast.loss(run)
            state = run.progress().removeprefix("is ").removeprefix("has ")
            used = "yes" if run in result.runs.values() else "no"
            rate = f"{run.rate:g}" if run.rate else ""
            rows.append(
                [
                    run.folder,
                    result.arm.label,
                    run.seed,
                    rate,
                    state,
                    used,
                    "" if loss is None else f"{loss:.4f}",
                ]
            )
    rows += [[run.folder, "", "", "", "trained no step", "no", ""] for run in study.unknown]
    columns = ["folder", "arm", "seed", "rate", "state", "compared", study.results[0].contrast.loss_name]
    return Table(columns, rows, "Every run that was planned or found.")
