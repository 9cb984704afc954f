"""Measure each layer's geometry, before any edit, without touching what the layer computes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from ..compat.patching import patch
from ..geometry.attention import forward_with_sinks
from ..geometry.diagnostics import split
from ..geometry.projection import Diagonal
from ..geometry.torch_attention import torch_kernel
from ..geometry.torch_passes import self_attention_weight, widen
from ..run_record import MEASURES
from ..settings.hybrids import has_other_attention
from .local.masks import visible_keys, window_of
from .residual import AddToStream, UpdateWithBias

VALUE, ATTN, MLP, SELF_WEIGHT = range(len(MEASURES))
LONGEST_MASK = 16_384
"""A mask takes 4·T² bytes on its way to the kernel: 1 GiB at this length."""


def why_attention_is_unmeasurable(config: TransformerConfig, packed_tokens: int = 0) -> str | None:
    """Return the setting, if any, that makes the meter's attention differ from the layer's, or too large."""
    windowed_tokens = config.max_seq_length_per_sample or 0 if config.window_size else 0
    flags = {
        f"a window or packing over more than {LONGEST_MASK:,} tokens": (
            max(packed_tokens, windowed_tokens) > LONGEST_MASK
        ),
        "--context-parallel-size": config.context_parallel_size > 1 or config.dynamic_context_parallel,
        "--attn-logit-softcapping": config.attn_logit_softcapping is not None,
        "--experimental-attention-variant": has_other_attention(config),
        "--fp8-multi-head-attention": config.fp8_multi_head_attention,
    }
    return next((flag for flag, value in flags.items() if value), None)


class GeometryMeter:
    """Weighted sums over this rank's tokens and heads.

    Added over all ranks, the sums and the weights give the same mean under every layout. Data that is
    replicated on several ranks is counted equally often in both.
    """

    def __init__(self, num_layers: int, device: torch.device | int, with_attention: bool = True) -> None:
        self.with_attention = with_attention
        self.totals = torch.zeros(num_layers, len(MEASURES), 2, dtype=torch.float64, device=device)
        self.padding: Tensor | None = None
        """`[batch, tokens]`, True for the tokens that Megatron added to the present micro-batch."""

    @contextmanager
    def attached(self, models: Sequence[torch.nn.Module]) -> Iterator[None]:
        layers = (m for model in models for m in model.modules() if isinstance(m, TransformerLayer))
        with ExitStack() as stack:
            for model in models:
                stack.enter_context(model.register_forward_pre_hook(self._note_padding, with_kwargs=True))
            for layer in layers:
                if layer.is_mtp_layer:
                    continue
                core = getattr(layer.self_attention, "core_attention", None)
                if core is not None and self.with_attention:
                    hook = partial(self._measure_attention, layer)
                    stack.enter_context(core.register_forward_pre_hook(hook, with_kwargs=True))
                for slot, measure in (("self_attn_bda", ATTN), ("mlp_bda", MLP)):
                    stack.enter_context(_watching(layer, slot, partial(self._measure_update, layer, measure)))
            yield

    def _note_padding(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.padding = kwargs.get("padding_mask")

    @torch.no_grad()
    def _measure_attention(
        self, layer: Any, core: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Measure the value's parallel ratio and the self-attention weight, in a separate attention pass.

        No backend returns its attention weights, and a fused edit hides its input.
        """
        if _is_recomputing():
            return
        query, key, value = (x if x.dim() == 4 else x[:, None] for x in args[:3])
        # Transformer Engine ignores the mask tensor when its mask type is causal.
        hidden = args[3] if isinstance(core, DotProductAttention) else None
        window = window_of(layer.config, layer.layer_number)
        visible = visible_keys(query, key, hidden, window, kwargs.get("packed_seq_params"))
        scale = getattr(layer.self_attention, "softmax_scale", None) or layer.config.softmax_scale
        kernel = torch_kernel(query, key, scale or query.size(-1) ** -0.5, visible)
        output, lse, _ = forward_with_sinks(kernel, query, key, value, getattr(core, "softmax_offset", None))
        parts = split(output.unflatten(2, (value.size(2), -1)), value.unsqueeze(3))
        self._add(layer, VALUE, *parts.ratio())
        weight = self_attention_weight(Diagonal(query, key, lse, kernel.scale))
        self._add(layer, SELF_WEIGHT, weight, torch.ones_like(weight))

    @torch.no_grad()
    def _measure_update(
        self, layer: Any, measure: int, update_with_bias: UpdateWithBias, stream: Tensor
    ) -> None:
        if not _is_recomputing():
            update, bias = update_with_bias
            self._add(
                layer, measure, *split(update if bias is None else widen(update) + bias, stream).ratio()
            )

    def _add(self, layer: Any, measure: int, values: Tensor, weights: Tensor) -> None:
        """Add weighted values to a layer's totals. Both tensors are `[tokens, batch, ...]`."""
        if self.padding is not None:
            padding = self.padding.T
            if len(padding) > len(weights):  # sequence parallelism has split the tokens
                padding = padding.chunk(layer.tp_group.size())[layer.tp_group.rank()]
            weights = weights.masked_fill(padding.reshape(*padding.shape, *[1] * (weights.dim() - 2)), 0)
        sums = [x.sum(dtype=torch.float64) for x in (torch.where(weights > 0, values * weights, 0), weights)]
        self.totals[layer.layer_number - 1, measure] += torch.stack(sums)


@contextmanager
def _watching(layer: Any, slot: str, watch: Callable[[UpdateWithBias, Tensor], None]) -> Iterator[None]:
    original = getattr(layer, slot)

    def watched(training: bool, fused: bool) -> AddToStream:
        def add(update_with_bias: UpdateWithBias, stream: Tensor, dropout: float) -> Tensor:
            watch(update_with_bias, stream)
            return original(training, fused)(update_with_bias, stream, dropout)

        return add

    if isinstance(original, torch.nn.Module):  # a layer without this sub-layer holds an identity module
        yield
        return
    patch(layer, **{slot: watched})
    try:
        yield
    finally:
        patch(layer, **{slot: original})


def _is_recomputing() -> bool:
    """Whether this forward runs inside a backward pass, and so has been measured once already."""
    return torch._C._current_graph_task_id() != -1
