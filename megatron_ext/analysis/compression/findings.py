"""Turn the scores of compressed models into the tables, figures and JSON of a report."""

import math
from dataclasses import asdict
from typing import Any

from matplotlib.ticker import PercentFormatter

from ..passes import Perplexity
from ..report.findings import PARTS, Findings, number
from ..report.page import Block, Picture, Section, Table
from ..report.plots import GREY, counting_axis, drawable, legend_above, panels, paper_style, series_style
from .candidates import Calibration
from .scores import Curve, ModelScore, ranked

_COMPONENTS = {"perp": "Perpendicular", "parallel": "Parallel"}
_ERROR = (
    "Each layer of a compressed model gets the baseline's input. The error in its update is split into two "
    "parts: parallel and perpendicular to the baseline's update. The length of each part is divided by the "
    "length of that update, and averaged over tokens."
)
_CONTROL = (
    "In many dimensions, almost any error is mostly perpendicular. So we also show the values for an error "
    "of the same size in a random direction, and label them isotropic. They are a fixed share of the total "
    "error in every layer. A method is unusual only where its values differ from them."
)


def compression_findings(
    baseline: Perplexity, scores: list[ModelScore], calibration: Calibration | None
) -> Findings:
    scores = ranked(scores)
    table = _ranking(baseline, scores)
    with paper_style():
        layers, control = _layers(scores), _control(scores)
    ranking: list[Block] = [_ERROR, table]
    calibrated = None
    if calibration:
        windows, context = calibration.windows.shape
        calibrated = {"text": calibration.text, "windows": windows, "context": context}
        made = [(score.name, score.method) for score in scores if score.method]
        caption = f"Calibrated on {windows} windows of {context:,} tokens of {calibration.text}."
        ranking.append(Table(("Made here", "Method"), made, caption))
    sections = [
        Section("Ranking", ranking),
        Section("By layer", [layers]),
        Section("Against an isotropic error", [_CONTROL, control, _details(scores)]),
    ]
    data = {
        "baseline": asdict(baseline),
        "calibration": calibrated,
        "models": [asdict(score) for score in scores],
    }
    figures = {"compression-layers": layers, "compression-control": control}
    return Findings("compression", data, table, sections, figures)


def _ranking(baseline: Perplexity, scores: list[ModelScore]) -> Table:
    rows = [("", "baseline", number(baseline.perplexity, 2), *[""] * 5)]
    for rank, score in enumerate(scores, 1):
        block = score.errors["block"]
        values = block.total.mean, block.perp.mean, block.parallel.mean, block.parallel.isotropic_mean
        errors = map(number, (*values, block.perp.pearson))
        rows.append((str(rank), score.name, number(score.perplexity.perplexity, 2), *errors))
    columns = "Rank", "Model", "Perplexity", "Error", "Perp.", "Parallel", "Parallel if isotropic", "r"
    caption = (
        "The relative error in what a block adds to the residual stream, averaged over layers. The models "
        "are sorted by their perpendicular error. r is the correlation between the perpendicular and the "
        "total error, across layers. It needs three layers whose errors differ, and is otherwise n/a."
    )
    return Table(columns, rows, caption)


def _details(scores: list[ModelScore]) -> Table:
    rows = []
    for part, label in PARTS.items():
        for score in scores:
            errors = score.errors[part]
            values = [errors.total.mean]
            for component in errors.perp, errors.parallel:
                values += [component.mean, component.isotropic_mean, component.pearson, component.spearman]
            rows.append((label, score.name, *map(number, values)))
    beside = "If isotropic", "r", "ρ"
    caption = "Means over layers. r and ρ are Pearson's and Spearman's correlations with the total error."
    return Table(("Update", "Model", "Error", "Perp.", *beside, "Parallel", *beside), rows, caption)


def _layers(scores: list[ModelScore]) -> Picture:
    figure, all_axes = panels(3, 2, height=2.1, sharex=True, sharey="row")
    cells = [(component, part) for component in _COMPONENTS for part in PARTS]
    for axes, (component, part) in zip(all_axes, cells, strict=True):
        for index, score in enumerate(scores):
            axes.plot(getattr(score.errors[part], component).by_layer, markersize=2, **_style(index, score))
    for top, bottom, title in zip(all_axes[:3], all_axes[3:], PARTS.values(), strict=True):
        top.set_title(title)
        counting_axis(bottom, "Layer")
    for axes, label in zip(all_axes[::3], _COMPONENTS.values(), strict=True):
        axes.set(ylabel=f"{label} error", ylim=(0, None))
    legend_above(figure, all_axes[0], columns=_legend_columns(scores))
    return Picture(
        figure,
        "The norms of the perpendicular error and the parallel error. Both are divided by the norm of what "
        "the baseline's layer adds to the residual stream.",
    )


def _control(scores: list[ModelScore]) -> Picture:
    figure, all_axes = panels(3, sharey=True)
    for axes, (part, title) in zip(all_axes, PARTS.items(), strict=True):
        for index, score in enumerate(scores):
            errors = score.errors[part]
            axes.plot(_shares(errors.parallel, errors.total), markersize=2, **_style(index, score))
        isotropic = scores[0].errors[part].parallel.isotropic_share
        axes.axhline(isotropic, color=GREY, linestyle="--", linewidth=0.9, label="Isotropic")
        axes.set_title(title)
        counting_axis(axes, "Layer")
    all_axes[0].set(ylabel="Parallel error / total error", ylim=(0, None))
    all_axes[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend_above(figure, all_axes[0], columns=_legend_columns(scores))
    return Picture(
        figure,
        "How much of the error is parallel to the layer's update. The dashed line shows the same share "
        "for an error in a random direction.",
    )


def _shares(part: Curve, total: Curve) -> list[float]:
    pairs = zip(part.by_layer, total.by_layer, strict=True)
    return [value / whole if value is not None and whole else math.nan for value, whole in pairs]


def _style(index: int, score: ModelScore) -> dict[str, Any]:
    return series_style(index) | {"label": _label(index, score)}


def _label(index: int, score: ModelScore) -> str:
    name = drawable(score.name)
    return f"{index + 1}. {name if len(name) <= 50 else f'…{name[-49:]}'}"


def _legend_columns(scores: list[ModelScore]) -> int:
    return 110 // max(len(_label(index, score)) + 1 for index, score in enumerate(scores))
