"""A comparison as a table, as JSON and as a page."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...files import FolderKind
from ..evaluation.results import MEAN
from ..output import PAGE, RESULTS
from ..page import Block, Picture, Section, Table, render_page
from ..plots import figure_bytes, paper_style
from .caveats import caveats
from .figures import geometry_figure, geometry_over_training, loss_figure
from .paired import CONFIDENCE, Arm, Comparison, Paired

FORMAT, FORMAT_VERSION = "dirgeo-comparison", 1
PLOT = "loss.png"
COMPARISON = FolderKind.holding_only("a comparison", PAGE, PLOT, RESULTS)


def summary_table(comparison: Comparison) -> Table:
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


def to_dict(comparison: Comparison) -> dict[str, Any]:
    def stored(paired: Paired | None) -> dict[str, Any] | None:
        return None if paired is None else asdict(paired)

    arms = [
        {
            "edit": arm.edit.to_dict(),
            "runs": {seed: str(run.folder) for seed, run in arm.runs.items()},
            "loss": stored(comparison.loss(arm)),
            "loss_difference": stored(comparison.loss_difference(arm)),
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
    result = {"loss": comparison.loss_name, "step": comparison.step, "confidence": CONFIDENCE, "arms": arms}
    return _finite({"format": FORMAT, "version": FORMAT_VERSION, **result, "warnings": caveats(comparison)})


def write_report(comparison: Comparison, folder: Path) -> None:
    """Into a folder that exists."""
    with paper_style():
        losses, geometry = loss_figure(comparison), geometry_figure(comparison)
    sections = [Section("Result", [summary_table(comparison)])]
    if warnings := caveats(comparison):
        sections.append(Section("Warnings", warnings))
    caption = "Means over seeds. On the right, dots are single seeds and bands are confidence intervals."
    sections.append(Section("Loss", [Picture(losses, caption)]))
    measured: Block = "No run was trained with --dirgeo-log-interval."
    if geometry:
        measured = Picture(geometry, "Before the edit; means over layers and seeds.")
    sections.append(Section("Geometry over training", [measured]))
    if comparison.zero_shot_names():
        sections.append(Section("Zero-shot scores", [_zero_shot_table(comparison)]))
    sections.append(Section("Runs", [_runs_table(comparison)]))
    (folder / PAGE).write_text(render_page("dirgeo A/B comparison", sections), encoding="utf-8")
    (folder / PLOT).write_bytes(figure_bytes(losses, "png"))
    (folder / RESULTS).write_text(json.dumps(to_dict(comparison), indent=2) + "\n")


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
    return (
        f"{score.mean:{style}}" if score else "",
        f"{change.mean:+{style}}" if change else "",
        margins,
        style,
    )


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


def _finite(value: Any) -> Any:
    """JSON has no NaN, which is what a diverged run logs."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
