"""Turn a comparison into the tables, figures and JSON of its report."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ...files import FolderKind
from ..evaluation.results import MEAN
from ..report.findings import PAGE, RESULTS, Findings
from ..report.page import Block, Picture, Section, Table
from ..report.plots import paper_style
from .caveats import caveats
from .figures import geometry_figure, geometry_over_training, loss_figure
from .paired import CONFIDENCE, Arm, Comparison, Paired
from .rate_findings import RateFindings
from .rates import RateSweep, is_sweep
from .runs import Run
from .verdict import verdict_on

PLOT = "loss.png"
COMPARISON = FolderKind.holding_only("a comparison", PAGE, PLOT, RESULTS)


def compare_runs(runs: Sequence[Run]) -> Findings:
    sweep = RateSweep(runs) if is_sweep(runs) else None
    comparison = sweep.at_own_rates() if sweep else Comparison(runs)
    verdicts = {arm.label: verdict_on(comparison, arm) for arm in comparison.arms[1:]}
    headlines = [verdict.sentence for verdict in verdicts.values()]
    summary, warnings = _summary_table(comparison), caveats(comparison, sweep)
    rates = RateFindings(sweep, comparison) if sweep else None
    caption = "Means over seeds. On the right, dots are single seeds and bands are confidence intervals."
    with paper_style():
        losses, geometry = Picture(loss_figure(comparison), caption), geometry_figure(comparison)
    measured: Block = "No run was trained with --dirgeo-log-interval."
    if geometry:
        measured = Picture(geometry, "Before the edit; means over layers and seeds.")
    blocks: dict[str, Sequence[Block]] = {
        "Verdict": headlines,
        "Result": [summary],
        "Learning rates": [rates.table(), rates.picture()] if rates else [],
        "Warnings": warnings,
        "Loss": [losses],
        "Geometry over training": [measured],
        "Zero-shot scores": [_zero_shot_table(comparison)] if comparison.zero_shot_names() else [],
        "Runs": [_runs_table(comparison)],
    }
    sections = [Section(title, content) for title, content in blocks.items() if content]
    data: dict[str, Any] = _data(comparison) | {"warnings": warnings}
    for stored, arm in zip(data["arms"], comparison.arms, strict=True):
        verdict = verdicts.get(arm.label)
        stored["verdict"] = verdict and verdict.word
        stored["verdict_sentence"] = verdict and verdict.sentence
        stored["seeds_needed"] = verdict and verdict.seeds_needed
        stored["rates"] = rates and rates.data(arm.label)
    findings = Findings("comparison", data, summary, sections, {"loss": losses}, ["png"], warnings)
    tables = [rates.table()] if rates else []
    return replace(findings, title="dirgeo A/B comparison", headlines=headlines, more_tables=tables)


def _summary_table(comparison: Comparison) -> Table:
    columns = ["edit", "seeds", comparison.loss_name, "difference", "tokens to match", "step time"]
    rows = []
    for arm in comparison.arms:
        difference, tokens = comparison.loss_difference(arm), comparison.tokens_to_match(arm)
        rows.append(
            [
                arm.label,
                str(len(arm.runs)),
                f"{comparison.loss(arm).mean:.4f}",
                _cell(difference, "+.4f"),
                "not reached" if difference and not tokens else _cell(tokens, ".0%"),
                _cell(comparison.step_time_ratio(arm), "+.1%", offset=-1),
            ]
        )
    caption = (
        f"At step {comparison.step}, against {comparison.baseline.label}, paired by seed; ± is the "
        f"{CONFIDENCE:.0%} confidence interval. Tokens to match: the share of the baseline's tokens after "
        "which its last loss is reached."
    )
    if any(comparison.zero_shot(arm) for arm in comparison.arms):
        columns += ["zero-shot", "difference"]
        caption += " Zero-shot takes the wider of the intervals over seeds and over examples."
        for row, arm in zip(rows, comparison.arms, strict=True):
            score, change, margins, style = _scores(comparison, arm, MEAN)
            widest = max((margin for margin in margins if margin is not None), default=None)
            row += [score, change if widest is None else f"{change} ± {widest:{style}}"]
    return Table(columns, rows, caption)


def _data(comparison: Comparison) -> dict[str, Any]:
    def stored(paired: Paired | None) -> dict[str, Any] | None:
        return None if paired is None else asdict(paired)

    arms = [
        {
            "label": arm.label,
            "edit": arm.edit.to_dict(),
            "runs": {seed: str(run.folder) for seed, run in arm.runs.items()},
            "loss": stored(comparison.loss(arm)),
            "loss_difference": stored(comparison.loss_difference(arm)),
            "equal_cost_difference": stored(comparison.equal_cost_difference(arm)),
            "tokens_to_match": stored(comparison.tokens_to_match(arm)),
            "step_time_ratio": stored(comparison.step_time_ratio(arm)),
            "zero_shot": {
                name: {
                    "score": stored(comparison.zero_shot(arm, name)),
                    "difference": stored(comparison.zero_shot_difference(arm, name)),
                    "example_margin": comparison.zero_shot_example_margin(arm, name),
                }
                for name in comparison.zero_shot_names()
            },
            "loss_curve": {step: comparison.loss(arm, step).mean for step in comparison.steps},
            "geometry": geometry_over_training(arm),
        }
        for arm in comparison.arms
    ]
    return {"loss": comparison.loss_name, "step": comparison.step, "confidence": CONFIDENCE, "arms": arms}


def _zero_shot_table(comparison: Comparison) -> Table:
    names = comparison.zero_shot_names()
    rows = []
    for name in names[:1] if names[1:] == [MEAN] else names:  # the mean of one task would repeat it
        for arm in comparison.arms:
            score, change, margins, style = _scores(comparison, arm, name)
            rows.append(
                [name, arm.label, score, change, *("" if m is None else f"{m:{style}}" for m in margins)]
            )
    caption = "The luck of a seed and the choice of examples are separate errors. A real gain exceeds both."
    return Table(["task", "edit", "score", "difference", "± over seeds", "± over examples"], rows, caption)


def _scores(comparison: Comparison, arm: Arm, name: str) -> tuple[str, str, list[float | None], str]:
    """The cells of the score and its difference, the margins over seeds and examples, and their format."""
    score, change = comparison.zero_shot(arm, name), comparison.zero_shot_difference(arm, name)
    style = ".1%" if score is None or 0 <= score.mean <= 1 else ".2f"
    margins = [change.margin if change else None, comparison.zero_shot_example_margin(arm, name)]
    cells = f"{score.mean:{style}}" if score else "", f"{change.mean:+{style}}" if change else ""
    return *cells, margins, style


def _runs_table(comparison: Comparison) -> Table:
    rows = [
        [run.folder, run.edit, seed, f"{run.tokens_at(comparison.step):,.0f}", f"{losses.by_seed[seed]:.4f}"]
        for arm in comparison.arms
        for losses in [comparison.loss(arm)]
        for seed, run in arm.runs.items()
    ]
    return Table(["folder", "edit", "seed", "tokens", comparison.loss_name], rows)


def _cell(paired: Paired | None, style: str, offset: float = 0) -> str:
    if paired is None:
        return ""
    margin = "" if paired.margin is None else f" ± {paired.margin:{style.lstrip('+')}}"
    return f"{paired.mean + offset:{style}}{margin}"
