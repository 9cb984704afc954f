"""Put a study's report together: the decisions first, and then the details."""

from collections.abc import Sequence

from ...analysis.evaluation.results import CONFIDENCE
from ...analysis.report.findings import RESULTS, Findings
from ...analysis.report.page import Block, Picture, Section
from ...analysis.report.plots import paper_style
from ...files import FolderKind
from ..comparison.study import Study
from ..decision import decisions_of
from ..ladder.reach import Target
from ..ladder.trend import sizes_of, trends_of
from . import background
from .data import arm_data, decision_data, size_data, trend_data
from .figures import Styles, geometry_picture, loss_picture, rates_picture
from .health import health_table
from .ladder import EXPLANATION, ladder_picture, ladder_table
from .numbers import counted
from .probed import probe_blocks
from .tables import rates_table, runs_table, summary_table, zero_shot_table
from .warnings import warnings_of
from .wording import decision_card, trend_sentence, verdict_sentence

PLOT = "loss.png"
COMPARISON = FolderKind.marked_by("a comparison", RESULTS, is_replaced=True)


def findings_of(study: Study, remarks: Sequence[str] = (), target: Target | None = None) -> Findings:
    """Build the report. `remarks` are the caller's notes for the reader. `target` is the run to forecast."""
    results, sizes, styles = study.results, sizes_of(study), Styles(study.arms)
    trends, warnings = trends_of(sizes, target or Target()), warnings_of(study, sizes)
    if target and not sizes:
        warnings.append("--target needs a ladder: runs of several sizes on the same data.")
    decisions = decisions_of(study, trends)
    cards = [decision_card(x, styles.of(x.result.arm)["color"]) for x in decisions]
    baselines = [size.baseline for size in sizes] or study.baselines
    families = [[baseline, *study.compared_with(baseline)] for baseline in baselines]
    forecasts = [trend_sentence(trend) for trend in trends]
    verdicts = [
        verdict_sentence(result) for baseline in baselines for result in study.compared_with(baseline)
    ]
    summary, scores = summary_table(families), zero_shot_table(families)
    ladder = [ladder_table(sizes, trends)] if trends else []
    rates = [rates_table(results)] if any(result.arm.is_sweep for result in results) else []

    # Each baseline is drawn with its own arms, since sizes lie too far apart to share an axis.
    with paper_style():
        scaling = ladder_picture(sizes, trends, styles) if trends else None
        losses, swept, geometry = (
            [picture for family in families if (picture := draw(family, styles))]
            for draw in (loss_picture, rates_picture, geometry_picture)
        )
        probes = [block for family in families for block in probe_blocks(family, styles)]
    main: list[Picture] = [scaling] if scaling else losses[:1]

    key = f"Ranges are {CONFIDENCE:.0%} intervals. A negative change in loss is an improvement."
    key += f" This report has {counted(len(warnings), 'warning')}, listed below." if warnings else ""
    blocks: dict[str, Sequence[Block]] = {
        "Decision": [*cards, *remarks, key, *main] if cards else remarks,
        "Warnings": warnings,
        "Result": [summary, *verdicts, background.glossary(summary.columns)],
        "Over the sizes": [*ladder, *forecasts, EXPLANATION] if trends else [],
        "Loss": [picture for picture in losses if not (cards and picture in main)],
        "Learning rates": [*rates, *swept],
        "Zero-shot scores": [scores] if scores.rows else [],
        "Context and rounded weights": probes,
        "Stability and cost": [health_table(results)],
        "Geometry over training": geometry,
        "What was compared": [*background.what_was_compared(results, families), runs_table(study)],
    }
    first = results[0].contrast
    data = {
        "decisions": [decision_data(decision) for decision in decisions],
        "loss": first.loss_name,
        "step": first.step(first.baseline),
        "confidence": CONFIDENCE,
        "arms": [arm_data(result, bool(rates)) for result in results],
        "sizes": [size_data(size, trends) for size in sizes],
        "trends": [trend_data(trend) for trend in trends],
        "warnings": warnings,
        "remarks": list(remarks),
    }
    return Findings(
        kind="comparison",
        data=data,
        summary=summary,
        sections=[Section(title, content) for title, content in blocks.items() if content],
        figures={"loss": main[0]} if main else {},
        figure_formats=["png"],
        warnings=warnings,
        title="dirgeo A/B comparison",
        headlines=[*forecasts, *verdicts, *remarks],
        more_tables=[*ladder, *rates],
        decisions=cards,
    )
