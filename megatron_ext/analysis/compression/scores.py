"""Summarise a compressed model's errors over its layers, and compare them with a random error."""

import statistics
from dataclasses import dataclass
from typing import Literal

from transformers import PreTrainedModel

from ..passes import Perplexity, TextPasses
from ..report.findings import mean
from .errors import LayerError, isotropic_shares, measure_errors


@dataclass(frozen=True)
class Curve:
    """A relative error: each layer's mean and standard deviation over tokens, and the mean over layers."""

    mean: float | None
    by_layer: list[float | None]
    deviation_by_layer: list[float | None]


@dataclass(frozen=True)
class Component(Curve):
    pearson: float | None
    """The correlation with the total error, across layers."""
    spearman: float | None
    isotropic_share: float
    """The fraction of the total that an error in a random direction would have."""
    isotropic_mean: float | None


@dataclass(frozen=True)
class PartScore:
    total: Curve
    perp: Component
    parallel: Component


@dataclass(frozen=True)
class ModelScore:
    name: str
    method: str | None
    """None for a checkpoint that the user passed, because its method is unknown."""
    perplexity: Perplexity
    errors: dict[str, PartScore]


def score(
    name: str, method: str | None, baseline: PreTrainedModel, compressed: PreTrainedModel, passes: TextPasses
) -> ModelScore:
    # Run a complete forward pass first, because a packed checkpoint unpacks its weights in the first pass.
    perplexity = passes.perplexity(compressed, f"{name}: perplexity")
    errors = measure_errors(baseline, compressed, passes, f"{name}: errors")
    width = baseline.config.get_text_config().hidden_size
    parts = {part: _summarise(list(layers.values()), width) for part, layers in errors.items()}
    return ModelScore(name, method, perplexity, parts)


def ranked(scores: list[ModelScore]) -> list[ModelScore]:
    """Sort by the block's perpendicular error, smallest first. That error also covers MLP-only methods."""
    return sorted(scores, key=lambda score: score.errors["block"].perp.mean or 0.0)


def _summarise(layers: list[LayerError], width: int) -> PartScore:
    total, components = _curve(layers, "total"), {}
    for name, share in isotropic_shares(width).items():
        curve = _curve(layers, name)
        components[name] = Component(
            **vars(curve),
            pearson=_correlation(total, curve, "linear"),
            spearman=_correlation(total, curve, "ranked"),
            isotropic_share=share,
            isotropic_mean=None if total.mean is None else share * total.mean,
        )
    return PartScore(total, **components)


def _curve(layers: list[LayerError], name: str) -> Curve:
    means = [getattr(layer, name).mean for layer in layers]
    return Curve(mean(means), means, [getattr(layer, name).deviation for layer in layers])


def _correlation(first: Curve, second: Curve, method: Literal["linear", "ranked"]) -> float | None:
    """Return the correlation. It is None for a constant curve, or for two points, which always fit a line."""
    pairs = [(a, b) for a, b in zip(first.by_layer, second.by_layer, strict=True) if None not in (a, b)]
    try:
        return statistics.correlation(*zip(*pairs, strict=True), method=method) if len(pairs) > 2 else None
    except statistics.StatisticsError:
        return None
