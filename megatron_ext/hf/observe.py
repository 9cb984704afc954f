"""Watch what each layer does during a forward pass, without changing it and with no T×T matrix.

On an edited model, a sub-layer's tensors are taken before the edit, and a block's update includes the edit.
All tensors are detached, and padding positions are included.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import DirgeoError
from ..geometry.attention import forward_with_sinks, own
from ..geometry.projection import Diagonal
from ..geometry.torch_attention import by_head, torch_kernel
from ..geometry.torch_passes import self_attention_weight, widen
from .carried.interface import offer_watch, route_attention
from .carried.layer_edit import Arguments, BranchTap, stream_in, stream_out
from .carried.masks import Mask
from .carried.value_sites import Softmax, weighted
from .layers import find_decoder


@dataclass(frozen=True)
class Update:
    """What a part of a layer adds to the stream that entered it. Both are `[batch, tokens, width]`."""

    layer: int
    part: str
    """`"attention"`, `"mlp"` or `"block"`."""
    update: Tensor
    stream: Tensor


@dataclass(frozen=True)
class Attention:
    layer: int
    output: Tensor
    """`o`, before the output projection: `[batch, tokens, heads, dim]`."""
    value: Tensor
    """Each token's own `v`, shaped like `output`: a query head gets the `v` of its group."""
    self_weight: Tensor
    """`A_tt`, `[batch, tokens, heads]`; 0 for padding."""
    weights: Callable[[], Tensor]
    """Computes the whole attention map, `[batch, heads, tokens, keys]`. For short prompts."""


@contextmanager
def observe(
    model: nn.Module,
    on_update: Callable[[Update], None] | None = None,
    on_attention: Callable[[Attention], None] | None = None,
) -> Iterator[None]:
    """Call functions from every layer of a model, while the `with` block lasts.

    Args:
        model: a loaded transformers decoder, stock or edited.
        on_update: gets the update of each attention, each MLP and each whole block.
        on_attention: gets each layer's values and attention output. It costs a second attention pass.

    Raises:
        DirgeoError: if the model is a hybrid, or dirgeo cannot find these places in its layers.
    """
    decoder, points = find_decoder(model)
    hybrid = points.recurrent and f"its layer {points.recurrent[0]} has no softmax attention"
    if (
        obstacle := hybrid
        or (on_attention and points.value_obstacle)
        or (on_update and points.residual_obstacle)
    ):
        raise DirgeoError(
            f"dirgeo cannot measure the layers of this {decoder.config.model_type} model: {obstacle}."
        )
    with ExitStack() as undo:
        if on_attention:
            route_attention(decoder.config, undo)
        for index, layer in enumerate(decoder.get_submodule(points.layers)):
            if on_attention:
                hook = partial(offer_watch, partial(_report_attention, on_attention, index))
                attention = layer.get_submodule(points.attention)
                undo.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
            if on_update:
                for part, branch in ("attention", points.attention_branch), ("mlp", points.mlp_branch):
                    tap = BranchTap(partial(_report_update, on_update, index, part))
                    tap.attach(layer, branch, undo, first=True)
                on_block = partial(_report_block, on_update, index)
                undo.enter_context(layer.register_forward_hook(on_block, with_kwargs=True))
        yield


def _report_update(
    report: Callable[[Update], None], index: int, part: str, update: Tensor, z: Tensor
) -> None:
    report(Update(index, part, update.detach(), z.detach()))


def _report_block(
    report: Callable[[Update], None],
    index: int,
    layer: nn.Module,
    args: Arguments,
    kwargs: dict[str, Any],
    output: Any,
) -> None:
    output = stream_out(output)
    stream = stream_in(args, kwargs).to(output.device)
    _report_update(report, index, "block", widen(output) - widen(stream), stream)


def _report_attention(
    report: Callable[[Attention], None],
    index: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    softmax: Softmax,
) -> None:
    query, key, value = query.detach(), key.detach(), value.detach()
    pieces = []
    for block in mask.blocks(query.device, explicit=not softmax.has_kernel):
        q, k, v = block.take(query, key, value)
        if block.visible is None or softmax.has_kernel:
            kernel = torch_kernel(q, k, softmax.scale, block.visible)
            with torch.no_grad():  # the sinks are weights
                output, lse, _ = forward_with_sinks(kernel, q, k, v, softmax.sinks)
            self_weight = self_attention_weight(Diagonal(q, own(k, q), lse, softmax.scale))
        else:
            output, self_weight = weighted(
                softmax.weights(q, k, block.visible).detach(), widen(by_head(v, q))
            )
        pieces.append((output, by_head(own(v, q), q), self_weight))
    output, own_value, self_weight = (torch.cat(x).transpose(0, 1) for x in zip(*pieces, strict=True))
    report(Attention(index, output, own_value, self_weight, partial(_whole_map, query, key, mask, softmax)))


def _whole_map(query: Tensor, key: Tensor, mask: Mask, softmax: Softmax) -> Tensor:
    weights = widen(query).new_zeros(query.size(1), query.size(2), len(query), len(key))
    for block in mask.blocks(query.device, explicit=True):
        assert block.visible is not None
        part = softmax.weights(query[block.queries], key[block.keys], block.visible)
        keys = torch.arange(len(key), device=key.device)[block.keys]  # a key can appear twice here
        weights[:, :, block.queries].index_add_(-1, keys, part)
    return weights
