"""Define what a family's module states, and list a model's weights from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from .architecture import Architecture
from .attention import AttentionPart
from .config_rules import ConfigRule
from .delta_net import DeltaNet
from .edit_points import EditPoints
from .mlp import DenseMLP, ExpertMLP
from .weights import EMBEDDING, OUTPUT_LAYER, Module, Weight


@dataclass(frozen=True)
class Family:
    """A family whose edit points are known, so that they need not be found from a model."""

    name: str
    model_type: str
    edit_points: EditPoints = field(default_factory=EditPoints)


@dataclass(frozen=True, kw_only=True)
class ConvertibleFamily(Family):
    """A family that can also be exported from Megatron and imported into it. The defaults are Llama's."""

    keys: Mapping[str, str]
    """Field of `Architecture` -> config key that holds the same value."""
    always: Mapping[str, Any]
    """Fields of `Architecture` that the family has no key for."""
    rules: tuple[ConfigRule, ...]
    """Rules for the fields and keys that do not map one to one."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Config key -> the only value that Megatron supports."""
    attention: AttentionPart
    mlp: DenseMLP | ExpertMLP
    delta_net: DeltaNet = field(default_factory=DeltaNet)
    base: str = "model."
    """The prefix of every tensor's name, except for the output layer."""
    embedding: str = "embed_tokens"
    positions: str = ""
    layer: str = "layers.{layer}."
    final_norm: str = "norm"
    output_layer: str = "lm_head"
    transposed: bool = False
    """Whether its layers store weights as (in, out)."""
    is_last_resort: bool = False
    """Whether it is not in transformers, so that an export must carry its code."""
    priority: int = 0
    """If several families fit a model equally well, the one with the highest priority is chosen."""

    def weights(self, model: Architecture) -> list[Weight]:
        """List the model's weights as Megatron holds them, each with its names in this family."""
        table = model.vocab_size, model.hidden_size
        weights = Module(EMBEDDING, self.embedding, table).weights(self.base)
        if model.position_embedding_type == "learned_absolute":
            shape = model.max_position_embeddings, model.hidden_size
            weights += Module("embedding.position_embeddings", self.positions, shape).weights(self.base)
        for layer in range(model.num_layers):
            mixer = self.delta_net if layer in model.delta_net_layers else self.attention
            for module in (*mixer.modules(model), *self.mlp.modules(model, layer)):
                weights += module.weights(self.base + self.layer.format(layer=layer), layer)
        weights += Module.norm(model, "decoder.final_layernorm", self.final_norm).weights(self.base)
        if not model.tied_embeddings:
            weights += Module(OUTPUT_LAYER, self.output_layer, table).weights("")
        return weights

    def count_parameters(self, model: Architecture) -> int:
        return sum(prod(weight.shape) for weight in self.weights(model))

    def count_largest_part(self, model: Architecture) -> int:
        """Count the parameters of the largest layer, or of all that is outside the layers if that is more."""
        counts: Counter[int | None] = Counter()
        for weight in self.weights(model):
            counts[weight.layer] += prod(weight.shape)
        return max(counts.values())

    def from_megatron(self, model: Architecture, weight: Weight, tensor: Tensor) -> dict[str, Tensor]:
        parts = weight.module.layout.split(model, tensor, len(weight.names))
        return {name: self._oriented(weight, part) for name, part in zip(weight.names, parts, strict=True)}

    def to_megatron(self, model: Architecture, weight: Weight, parts: Sequence[Tensor]) -> Tensor:
        return weight.module.layout.join(model, [self._oriented(weight, part) for part in parts])

    def shapes(self, model: Architecture, weight: Weight) -> dict[str, tuple[int, ...]]:
        """Return the stored tensors' shapes. A stacked expert's weight is only a slice of its tensor."""
        parts = self.from_megatron(model, weight, torch.empty(weight.shape, device="meta"))
        stack = (model.num_experts or 0,) if weight.module.is_stacked else ()
        return {name: (*stack, *part.shape) for name, part in parts.items()}

    def _oriented(self, weight: Weight, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed and weight.layer is not None else tensor
