"""Turn a profile into the tables, figures and JSON of its report."""

from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from ...geometry.edit import VALUE_EXCLUDE_SELF, VALUE_FULL
from ..report import plots
from ..report.findings import PARTS, Findings, mean, number
from ..report.page import Picture, Section, Table
from ..report.plots import GREY, legend_above, panels, site_style
from .diagonal import DiagonalView
from .measure import SELF_WEIGHT, Profile

type Means = dict[str, list[Any]]

_VALUE_SITES = VALUE_FULL, VALUE_EXCLUDE_SELF
_BY_HEAD = {site: site_style(site)["label"] for site in _VALUE_SITES} | {SELF_WEIGHT: "Self-attention weight"}
_RATIO = (
    "An update has a part that is parallel to its reference vector, and a perpendicular part. The parallel "
    "ratio is the length of the first divided by that of the second. It is computed for each token, and then "
    "averaged. Above 1, the update mostly rescales the reference. Below 1, it mostly rotates the reference."
)
_DIAGONAL = (
    "With s⊥ = 1, a value edit is equivalent to changing each token's attention weight on itself. All other "
    "weights stay the same. The row is not renormalised, and the new weight can be negative."
)


def profile_findings(profile: Profile, view: DiagonalView) -> Findings:
    means = {name: [running.mean for running in profile[name].values()] for name in PARTS | _BY_HEAD}
    by_layer = means | {name: [mean(heads) for heads in means[name]] for name in _BY_HEAD}
    rows = [(layer, *map(number, row)) for layer, row in enumerate(zip(*by_layer.values(), strict=True))]
    rows.append(("mean", *(number(mean(column)) for column in by_layer.values())))
    caption = (
        "Parallel ratios, and each token's attention weight on itself. The last three columns are means over "
        "heads."
    )
    table = Table(("Layer", *PARTS.values(), *_BY_HEAD.values()), rows, caption)
    with plots.paper_style():
        layers, heads, diagonal = _layers(by_layer), _heads(means), _diagonal(view)
    sections = [
        Section("By layer", [_RATIO, layers, Table(table.columns, rows, caption, folded=True)]),
        Section("By head", [heads]),
        Section("The edit as a change of the diagonal", [_DIAGONAL, diagonal, _tokens(view)]),
    ]
    stored = {
        name: {"mean": means[name], "deviation": [running.deviation for running in profile[name].values()]}
        for name in means
    }
    figures = {"profile-layers": layers, "profile-heads": heads, "profile-diagonal": diagonal}
    return Findings("profile", {"profile": stored, "diagonal": asdict(view)}, table, sections, figures)


def _layers(by_layer: Means) -> Picture:
    figure, (residual, value) = panels(2, height=2.6, sharey=True)
    for (part, label), style in zip(PARTS.items(), (2, 3, 6), strict=True):  # the residual sites' colours
        residual.plot(by_layer[part], label=label, **plots.series_style(style))
    for site in _VALUE_SITES:
        value.plot(by_layer[site], **site_style(site))
    residual.set(title="Against the residual stream", ylabel="Parallel ratio")
    value.set(title="Against the token's own value")
    for axes in residual, value:
        axes.axhline(1, color=GREY, linestyle=":", linewidth=0.9)
        plots.counting_axis(axes, "Layer")
        plots.log_axis(axes)
    legend_above(figure, residual, value, columns=5)
    return Picture(
        figure,
        "The mean parallel ratio of each layer. In the right panel, the ratio is computed separately for "
        "each head.",
    )


def _heads(means: Means) -> Picture:
    figure, all_axes = panels(3, height=3.2, sharey=True)
    for axes, (name, title) in zip(all_axes, _BY_HEAD.items(), strict=True):
        values = np.array(means[name], dtype=float)
        # Clip the scale. Otherwise one head with an extreme value would put all the others in one colour.
        top = np.percentile(np.nan_to_num(values), 98)
        image = axes.imshow(values, aspect="auto", interpolation="none", vmin=0, vmax=top)
        figure.colorbar(image, ax=axes, extend="max")
        axes.set(title=title, xlabel="Head")
        axes.grid(False)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator("auto", integer=True))
    all_axes[0].set_ylabel("Layer")
    return Picture(
        figure,
        "For each head: the mean parallel ratio at the two value sites, and the mean attention weight "
        "of a token on itself.",
    )


def _diagonal(view: DiagonalView) -> Picture:
    positions = np.arange(len(view.tokens))
    labels = [plots.drawable(_shown(token)) for token in view.tokens]
    size = min(7, 300 / len(labels))
    height = 3.8 if len(labels) <= 32 else 5.6
    figure, (whole, own) = panels(2, height=height, sharey=True, width_ratios=(3, 2))
    # The first token often takes most of every row, so a square root keeps the other weights visible.
    root = PowerNorm(0.5, vmin=0, vmax=1)
    image = whole.imshow(view.weights, aspect="auto", interpolation="none", cmap="Blues", norm=root)
    figure.colorbar(image, ax=whole, ticks=(0, 0.05, 0.2, 0.5, 1))
    whole.set_xticks(positions, labels, rotation=90, fontsize=size)
    whole.set_yticks(positions, labels, fontsize=size)
    whole.set(title=f"Attention, layer {view.layer}, head {view.head}", xlabel="Key", ylabel="Query")
    whole.grid(False)
    bars = [(np.diagonal(view.weights), GREY, "Weight on itself")]
    for site, change in view.change.items():
        bars.append(
            (np.array(change), site_style(site)["color"], f"Change: {site_style(site)['label'].lower()}")
        )
    for offset, (values, colour, label) in zip((-0.27, 0, 0.27), bars, strict=True):
        own.barh(positions + offset, values, height=0.27, color=colour, label=label)
    own.axvline(0, color="black", linewidth=0.6)
    own.set(title=f"The diagonal at s∥ = {view.parallel_scale:g}", xlabel="Weight")
    own.set_ylim(len(labels) - 0.5, -0.5)
    legend_above(figure, own, columns=3)
    return Picture(
        figure,
        "Left: the attention map of one head. Right: how each edit changes the diagonal of that map, with "
        f"scope={view.scope}.",
    )


def _tokens(view: DiagonalView) -> Table:
    rows = [
        (at, repr(token), number(view.weights[at][at]), *(number(x[at]) for x in view.change.values()))
        for at, token in enumerate(view.tokens)
    ]
    columns = ("Position", "Token", "Weight on itself", *(f"Change: {site}" for site in view.change))
    return Table(columns, rows, "The diagonal, token by token.", folded=True)


def _shown(token: str) -> str:
    text = token.strip(" ") or "␣"
    return text if len(text) <= 14 else f"{text[:13]}…"
