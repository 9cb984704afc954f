"""Run each layer of a compressed model on the baseline's input, and split the error of its updates."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...errors import DirgeoError
from ...geometry.diagnostics import split
from ...geometry.torch_passes import widen
from ...hf.layers import find_decoder, layers_of
from ...hf.observe import Update, observe
from ..passes import Running, TextPasses


@dataclass(frozen=True)
class LayerError:
    """The lengths of the error `e = Δ_compressed − Δ_base` and of its parts, each divided by `|Δ_base|`.

    The parts are perpendicular and parallel to `Δ_base`.
    """

    total: Running = field(default_factory=Running)
    perp: Running = field(default_factory=Running)
    parallel: Running = field(default_factory=Running)


type Errors = dict[str, dict[int, LayerError]]
"""By part of a layer, then by layer."""


@torch.no_grad()
def measure_errors(
    baseline: PreTrainedModel, compressed: PreTrainedModel, passes: TextPasses, stage: str
) -> Errors:
    comparison = _Comparison()
    with ExitStack() as hooks:
        hooks.enter_context(observe(baseline, comparison.keep))
        hooks.enter_context(observe(compressed, comparison.compare))
        # These hooks come last, so that the twin runs after all three updates of a layer have been stored.
        for layer, twin in zip(layers_of(baseline), layers_of(compressed), strict=True):
            hooks.enter_context(layer.register_forward_hook(partial(_run_twin, twin), with_kwargs=True))
        for batch in passes.batches(baseline, stage):
            comparison.measured = batch.measured
            find_decoder(baseline)[0](input_ids=batch.inputs, use_cache=False)
    return comparison.errors


def isotropic_shares(width: int) -> dict[str, float]:
    """The expected length of each part of a unit error whose direction is uniformly random."""
    middle, above, below = (math.lgamma((width + step) / 2) for step in (0, 1, -1))
    return {
        "perp": math.exp(2 * middle - above - below),
        "parallel": math.exp(middle - above) / math.sqrt(math.pi),
    }


class _Comparison:
    """Holds the updates of one layer at a time."""

    def __init__(self) -> None:
        self.errors: Errors = defaultdict(lambda: defaultdict(LayerError))
        self.measured = torch.tensor(True)
        self._base: dict[str, Tensor] = {}

    def keep(self, seen: Update) -> None:
        self._base[seen.part] = seen.update

    def compare(self, seen: Update) -> None:
        base = widen(self._base.pop(seen.part))
        parts, length = split(widen(seen.update) - base, base), torch.linalg.vector_norm(base, dim=-1)
        total = torch.hypot(parts.parallel, parts.perp)
        if not total[self.measured].isfinite().all():
            raise DirgeoError(f"Layer {seen.layer}'s update is not finite. Try --dtype bfloat16 or float32.")
        error, counted = self.errors[seen.part][seen.layer], self.measured & (length > 0)
        error.total.add(total / length, counted)
        error.perp.add(parts.perp / length, counted)
        error.parallel.add(parts.parallel / length, counted)


def _run_twin(
    twin: nn.Module, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
) -> None:
    twin(*args, **kwargs)
