"""Compute one head's attention map on a prompt, and how each value edit changes its diagonal."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import DirgeoError
from ...geometry.edit import VALUE_EXCLUDE_SELF
from ...geometry.projection import MIN_SQUARED_NORM
from ...geometry.selection import resolve
from ...geometry.torch_passes import widen
from ...hf.layers import find_decoder
from ...hf.observe import Attention, observe
from ..text import Reader
from .measure import value_updates

MAX_TOKENS = 64
"""A figure has room to label this many."""


@dataclass(frozen=True)
class Probe:
    """The prompt, layer, head and edit to show. The default head is the one exclude-self changes most."""

    ids: list[int]
    tokens: list[str]
    layer: int
    head: int | None
    parallel_scale: float
    scope: str


@dataclass(frozen=True)
class DiagonalView:
    tokens: list[str]
    layer: int
    head: int
    parallel_scale: float
    scope: str
    weights: list[list[float]]
    """Rows are queries."""
    change: dict[str, list[float]]
    """By site: what to add to each token's weight on itself."""


def locate(config: PreTrainedConfig, layer: int | None, head: int | None) -> tuple[int, int | None]:
    """Check the layer and the head, and return non-negative indices. The default layer is the middle one."""
    layers, heads = config.get_text_config().num_hidden_layers, config.get_text_config().num_attention_heads
    return (
        layers // 2 if layer is None else resolve(str(layer), layers, "layers")[0],
        None if head is None else resolve(str(head), heads, "heads")[0],
    )


def read_prompt(reader: Reader, prompt: str) -> list[int]:
    ids = reader.prompt(prompt)
    if not 2 <= len(ids) <= MAX_TOKENS:
        remedy = "Shorten" if len(ids) > MAX_TOKENS else "Lengthen"
        raise DirgeoError(
            f"The attention map needs a prompt of 2 to {MAX_TOKENS} tokens, not {len(ids)}. {remedy} "
            "--prompt."
        )
    return ids


@torch.no_grad()
def diagonal_view(model: PreTrainedModel, probe: Probe) -> DiagonalView:
    layers: list[Attention] = []
    with observe(model, on_attention=layers.append):
        find_decoder(model)[0](input_ids=torch.tensor([probe.ids], device=model.device), use_cache=False)
    seen = layers[probe.layer]
    changes = {
        site: (probe.parallel_scale - 1) * _coefficient(update, widen(seen.value), probe.scope)[0]
        for site, update in value_updates(seen).items()
    }
    head = int(changes[VALUE_EXCLUDE_SELF].abs().sum(0).argmax()) if probe.head is None else probe.head
    change = {site: by_head[:, head].tolist() for site, by_head in changes.items()}
    weights = seen.weights()[0, head].tolist()
    return DiagonalView(probe.tokens, probe.layer, head, probe.parallel_scale, probe.scope, weights, change)


def _coefficient(update: Tensor, value: Tensor, scope: str) -> Tensor:
    """`α`, as `[batch, tokens, heads]`. In the joint scope all heads share one."""
    dims = (-2, -1) if scope == "joint" else (-1,)
    squared = value.square().sum(dims, keepdim=True).clamp_min(MIN_SQUARED_NORM)
    return ((update * value).sum(dims, keepdim=True) / squared).squeeze(-1).expand(value.shape[:-1])
