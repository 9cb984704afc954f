"""Register dirgeo's attention in transformers' table of attention implementations."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedConfig

from ...errors import DirgeoError
from ...geometry.edit import Edit
from ...geometry.projection import Projection
from .masks import Mask, as_mask, describe_mask, paged_mask
from .value_sites import Softmax, attend, can_decode, decode

# The table is global, and each saved model brings its own copy of this module, perhaps of another release.
IMPLEMENTATION = f"dirgeo_{zlib.crc32(__name__.encode()):08x}"


def set_until(undo: ExitStack, module: nn.Module, name: str, value: object) -> None:
    if name in vars(module):
        undo.callback(setattr, module, name, vars(module)[name])
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)


def route_attention(config: PreTrainedConfig, undo: ExitStack) -> None:
    """Send every attention layer of the model with this config here, until `undo` closes."""
    previous = config._attn_implementation
    # Other implementations read inputs that these two ignore, such as the bounds of packed documents.
    if previous not in ("sdpa", "eager") and not previous.startswith("dirgeo_"):
        raise DirgeoError(
            f"An edit at a value site does not work with attn_implementation={previous!r}. Load the model "
            "without that option: the edit uses torch's own fused kernels."
        )
    config._attn_implementation = IMPLEMENTATION
    undo.callback(setattr, config, "_attn_implementation", previous)


def pass_to_attention(kwargs: dict[str, Any], **extra: Any) -> dict[str, Any]:
    """Return the keywords for an attention module that hand `extra` on to `_attention`."""
    if not isinstance(kwargs.get("attention_mask"), Mask):
        for name in ("cache", "past_key_values", "layer_past"):
            if (cache := kwargs.get(name)) is not None and not isinstance(cache, DynamicCache):
                extra["dirgeo_unordered_cache"] = type(cache).__name__
    return {**kwargs, **extra}


def offer_watch(
    watch: Callable[..., None], attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Make the attention function call `watch` with its inputs. This is an attention module's pre-hook."""
    return args, pass_to_attention(kwargs, dirgeo_watch=watch)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    dirgeo_take_edit: Callable[[int], tuple[Edit, Projection]] | None = None,
    dirgeo_watch: Callable[[Tensor, Tensor, Tensor, Mask, Softmax], None] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if kwargs.get("output_attentions"):
        raise DirgeoError(
            "A model that is edited at a value site cannot return attention weights. Drop output_attentions."
        )
    if "write_index" not in kwargs:  # which continuous batching passes
        if (cache := kwargs.get("dirgeo_unordered_cache")) and key.size(2) > query.size(2):
            raise DirgeoError(
                f"An edit at a value site cannot use a {cache} together with a precomputed mask, because it "
                "then cannot find each token's own value vector. Pass a 2-D attention mask, or use a "
                "DynamicCache."
            )
        mask = as_mask(attention_mask, query.size(2), key.size(2))
    elif isinstance(attention_mask, Tensor) and "cache" not in kwargs:
        mask = paged_mask(attention_mask)
    else:  # older releases leave the paged cache to the attention function
        raise DirgeoError(
            "With an edit at a value site, continuous batching needs transformers 5.27 or later. Upgrade it."
        )
    edit, projection = dirgeo_take_edit(query.size(1)) if dirgeo_take_edit else (None, None)
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    softmax = Softmax(scale, kwargs.get("softcap"), kwargs.get("s_aux"))
    is_plain = softmax.has_kernel and softmax.sinks is None and not (dirgeo_watch or dropout)
    if edit and projection and is_plain and can_decode(query, key, value, mask, edit):
        return decode(query, key, value, mask, scale, edit, projection), None
    # Under autocast, rotary embeddings and norms leave the three in different dtypes.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (x.to(dtype).permute(2, 0, 1, 3) for x in (query, key, value))
    if dirgeo_watch:
        dirgeo_watch(query, key, value, mask, softmax)
    return attend(query, key, value, mask, softmax, dropout, edit).transpose(0, 1).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
