"""Apply the value sites around vLLM's attention layer, whichever kernel it runs.

That layer is given only the new tokens, as `[tokens, heads · dim]`. So `value` is each token's own, whatever
the cache holds. vLLM compiles a model as one graph, which nothing here may break.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...errors import DirgeoError
from ...geometry.edit import VALUE_EXCLUDE_SELF
from ...geometry.projection import Projection
from ...geometry.torch_passes import edit_groups
from .layer_edit import LayerEdit

_WIDEST_HEAD = 576
_MOST_SINKS_IN_FLASH_ATTENTION_3 = 64


def edited_attention(attention: Any, layer: LayerEdit, vllm_config: Any) -> nn.Module:
    """Return the layer to use in place of vLLM's `attention`."""
    if not layer.value_site:
        return attention
    is_latent = hasattr(attention, "kv_b_proj")
    mixin: type = _LatentValueFull if is_latent else _ValueFull
    if layer.value_site == VALUE_EXCLUDE_SELF:
        _check_exclude_self(attention, vllm_config, is_latent)
        attention, mixin = _with_sink_and_wider_heads(attention, vllm_config), _ExcludeSelf
    # A subclass and not a hook, because vLLM calls `forward` directly.
    base: type = type(attention)
    attention.__class__ = _mixed(mixin, base)
    attention.dirgeo_layer = layer
    all_reduce = import_module("vllm.distributed").tensor_model_parallel_all_reduce
    attention.dirgeo_projection = _AcrossRanks(**vars(layer.projection), all_reduce=all_reduce)
    return attention


@cache
def _mixed(mixin: type, base: type) -> type:
    return type(f"Edited{base.__name__}", (mixin, base), {})


@dataclass(frozen=True)
class _AcrossRanks(Projection):
    all_reduce: Any = None

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        return self.all_reduce(partial)


def _edited(attention: Any, output: Tensor, value: Tensor, weight: Tensor | None = None) -> Tensor:
    attention.dirgeo_layer.reach(attention.dirgeo_layer.value_site)
    return edit_groups(output.float(), value.float(), weight, attention.dirgeo_projection)[0].flatten(1)


class _ValueFull:
    def forward(self: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = super().forward(query, key, value)  # type: ignore[misc]
        by_group = (x.unflatten(1, (self.num_kv_heads, -1, self.head_size)) for x in (output, value))
        return _edited(self, *by_group).to(output.dtype)


class _LatentValueFull:
    """Applies `value-full` to latent attention.

    The cache holds only latents, so a token's own value is projected once more.
    """

    def forward(self: Any, query: Tensor, latent: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward(query, latent, *args, **kwargs)  # type: ignore[misc]
        projected = self.kv_b_proj(latent)
        key_and_value = projected[0] if isinstance(projected, tuple) else projected
        o, both = (x.unflatten(1, (self.num_heads, 1, -1)) for x in (output, key_and_value))
        return _edited(self, o, both[..., -self.v_head_dim :]).to(output.dtype)


class _ExcludeSelf:
    """Finds `a`, a token's attention to itself, although vLLM's kernels return no log-sum-exp.

    Extra channels of q and k subtract the token's own logit from its whole row, which leaves the softmax as
    it is and makes the own logit 0. A sink with logit 0 then weighs as much as the token itself, and has no
    value, so attention returns `o / (1 + a)`. A channel of ones in v returns `1 / (1 + a)`.
    """

    def forward(self: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dim, added = self.dirgeo_head_size, self.head_size - self.dirgeo_head_size
        q, k, v = (x.unflatten(1, (self.num_kv_heads, -1, dim)) for x in (query, key, value))
        offset = torch.cat(_in_two_parts(-(q.float() * k.float()).sum(-1, keepdim=True)), -1).to(q.dtype)
        q = torch.cat([q, pad(offset, (0, added - 2))], -1)
        wide_k, wide_v = (pad(x, (0, added), value=1.0).flatten(1) for x in (k, v))
        shrunk = super().forward(q.flatten(1), wide_k, wide_v).view(q.shape).float()  # type: ignore[misc]
        # vLLM leaves the rows of padding and of its warm-up runs unwritten.
        one_plus_weight = shrunk[..., dim : dim + 1].clamp(0.5, 1).reciprocal()
        return _edited(self, shrunk[..., :dim] * one_plus_weight, v, one_plus_weight - 1).to(query.dtype)


def _in_two_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split fp32 numbers into what bf16 holds exactly and the rest. A compiler would remove a plain cast."""
    leading = x.view(torch.int32).bitwise_and(~0xFFFF).view(torch.float32)
    return leading, x - leading


def _check_exclude_self(attention: Any, vllm_config: Any, is_latent: bool) -> None:
    faults = {
        "a cache of latents. Set VLLM_MLA_DISABLE=1, which caches full keys and values": is_latent,
        # A token's row is shifted by its own logit, which a sink cannot follow.
        "a model that has attention sinks of its own. Run this model with transformers": (
            getattr(attention, "has_sink", False)
        ),
        "a quantized KV cache. Pass --kv-cache-dtype with the model's own dtype": (
            attention.kv_cache_dtype not in ("auto", "bfloat16", "float16")
        ),
        "--decode-context-parallel-size. Drop that flag": (
            vllm_config.parallel_config.decode_context_parallel_size > 1
        ),
    }
    for fault in (fault for fault, applies in faults.items() if applies):
        raise DirgeoError(f"In vLLM, value-exclude-self cannot run with {fault}.")


def _with_sink_and_wider_heads(narrow: Any, vllm_config: Any) -> nn.Module:
    sizes = range(narrow.head_size + 8, _WIDEST_HEAD + 1, 8)
    if (size := next(filter(narrow.attn_backend.supports_head_size, sizes), None)) is None:
        raise DirgeoError(
            "value-exclude-self pads each attention head, so it needs a head size above "
            f"{narrow.head_size}. The backend {narrow.attn_backend.get_name()} supports no such size. Pass "
            "--attention-backend TRITON_ATTN."
        )
    del vllm_config.compilation_config.static_forward_context[narrow.layer_name]
    try:
        wide = type(narrow)(
            num_heads=narrow.num_heads,
            head_size=size,
            scale=narrow.impl.scale,
            num_kv_heads=narrow.num_kv_heads,
            cache_config=vllm_config.cache_config,
            quant_config=narrow.quant_config,
            per_layer_sliding_window=narrow.sliding_window,
            prefix=narrow.layer_name,
            # FlashAttention 3 takes sinks only in bf16, whatever the model's dtype. Other backends cast them.
            sinks=torch.zeros(
                narrow.num_heads, dtype=torch.bfloat16, device=vllm_config.device_config.device
            ),
        )
    except ValueError as error:
        raise DirgeoError(
            f"value-exclude-self needs an attention backend with sinks and head size {size}: {error}\n"
            "Pass --attention-backend TRITON_ATTN."
        ) from error
    _check_flash_attention(wide)
    wide.dirgeo_head_size = narrow.head_size
    return wide


def _check_flash_attention(wide: Any) -> None:
    """Refuse a version of FlashAttention that cannot run the sinks.

    vLLM picks the version after it has accepted the sinks, and would fail at the first token.
    """
    version, most = getattr(wide.impl, "vllm_flash_attn_version", None), _MOST_SINKS_IN_FLASH_ATTENTION_3
    faults = {
        f"For head size {wide.head_size}, vLLM chose FlashAttention 2, which does not": version == 2,
        f"FlashAttention 3 supports up to {most} sinks per rank, but this model needs {wide.num_heads}": (
            version == 3 and wide.num_heads > most
        ),
    }
    for fault in (fault for fault, applies in faults.items() if applies):
        raise DirgeoError(
            f"value-exclude-self needs an attention backend that supports sinks. {fault}. Pass "
            "--attention-backend TRITON_ATTN."
        )
