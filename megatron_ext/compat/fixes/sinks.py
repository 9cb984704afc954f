"""Fix the gradient of learnt attention sinks. `add_edit` applies this too, for a user's own script."""

from importlib import import_module
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ..patching import wrap

_HEADS_OF_SINKS = 1
"""The sinks' head dimension. The patched function also exchanges the max logits, whose heads come first."""


def count_sink_gradient_once() -> None:
    """Leave each context-parallel rank with the gradient of only the sinks that it has used.

    Upstream: Transformer Engine gives every rank the gradient of all sinks. Megatron then sums it over the
    ranks like any other weight's, so it is too large by their number, in the clipped norm too.
    """
    module = import_module("transformer_engine.pytorch.attention.dot_product_attention.context_parallel")

    @wrap(module, "flash_attn_a2a_communicate_softmax_offset")
    def keep_to_own_heads(
        exchange: Any, tensor: Tensor, dim: int, ranks: int, group: Any, stream: Any, before_attention: bool
    ) -> Tensor:
        if before_attention or dim != _HEADS_OF_SINKS:
            return exchange(tensor, dim, ranks, group, stream, before_attention)
        heads, rank = tensor.size(dim), group.rank()
        return pad(tensor, (0, 0, 0, 0, rank * heads, (ranks - 1 - rank) * heads))


PATCHES = [count_sink_gradient_once]
