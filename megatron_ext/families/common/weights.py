"""Pair each of Megatron's modules and weights with the tensors that a family stores it in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .architecture import Architecture

EMBEDDING = "embedding.word_embeddings"
OUTPUT_LAYER = "output_layer"


class Layout:
    """How a Megatron tensor splits into a family's tensors. The default is equal blocks of rows."""

    def split(self, model: Architecture, tensor: Tensor, count: int) -> Sequence[Tensor]:
        return tensor.chunk(count)

    def join(self, model: Architecture, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))


@dataclass(frozen=True)
class Module:
    """One of Megatron's modules. Two are equal if they are at the same place in the model."""

    name: str
    stored_as: str = field(compare=False)
    """The module's name in the family. If Megatron fuses several modules, their names, split by spaces."""
    shape: tuple[int, ...] = field(compare=False)
    has_bias: bool = field(default=False, compare=False)
    expert: int | None = None
    layout: Layout = field(default=Layout(), compare=False)
    fused_as: str | None = field(default=None, compare=False)
    """The prefix of a norm's keys when Transformer Engine fuses it into the next linear layer."""
    parameter: tuple[str, str] = field(default=("weight", "weight"), compare=False)
    """The name of its main tensor in Megatron, and in the family."""
    stored_bias: str = field(default="bias", compare=False)
    is_stacked: bool = field(default=False, compare=False)
    """Whether the family stores all experts in one tensor, along a new first axis."""
    sections: Sequence[tuple[str, int]] = field(default=(), compare=False)
    """The name and the length of each run of rows that Megatron saves under a key of its own."""

    @classmethod
    def norm(
        cls, model: Architecture, name: str, stored_as: str, fused_as: str | None = None, width: int = 0
    ) -> "Module":
        shape, has_bias = (width or model.hidden_size,), model.normalization == "LayerNorm"
        return cls(name, stored_as, shape, has_bias, fused_as=fused_as)

    def weights(self, prefix: str, layer: int | None = None) -> list["Weight"]:
        shapes = {self.parameter: self.shape}
        if self.has_bias:
            shapes["bias", self.stored_bias] = self.shape[:1]
        return [
            Weight(self, kind, layer, shape, [f"{prefix}{name}.{stored}" for name in self.stored_as.split()])
            for (kind, stored), shape in shapes.items()
        ]


@dataclass(frozen=True)
class Weight:
    module: Module
    kind: str
    """Its name in Megatron's module, such as "weight" or "bias"."""
    layer: int | None
    shape: tuple[int, ...] = field(compare=False)
    names: list[str] = field(compare=False)
    """The names of the family's tensors."""

    @property
    def is_norm(self) -> bool:
        return self.module.name.endswith("norm")

    @property
    def spans_vocabulary(self) -> bool:
        return self.module.name in (EMBEDDING, OUTPUT_LAYER)
