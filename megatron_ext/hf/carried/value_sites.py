"""Compute attention under a value edit, on tensors of `[sequence, batch, heads, dim]`."""

import torch
from torch import Tensor

from ...geometry.attention import edited_attention, own
from ...geometry.edit import DROP_DIAGONAL, VALUE_EXCLUDE_SELF, VALUE_FULL, Edit
from ...geometry.functional import edit_value
from ...geometry.projection import Projection
from ...geometry.torch_attention import by_head, plain_attention, torch_kernel
from ...geometry.torch_passes import widen
from .masks import Mask


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float, edit: Edit | None
) -> Tensor:
    """The heads that `edit` chooses are edited, and the others are not. No head is computed twice."""
    count = query.size(2)
    chosen = edit.head_indices(count) if edit else ()
    if len(chosen) in (0, count):
        return _attend_alike(query, key, value, mask, scale, dropout, edit)
    output = query.new_empty(*query.shape[:-1], value.size(-1))
    for heads, their_edit in (list(chosen), edit), (sorted(set(range(count)) - set(chosen)), None):
        groups = [head * key.size(2) // count for head in heads]
        tensors = query[:, :, heads], key[:, :, groups], value[:, :, groups]
        output[:, :, heads] = _attend_alike(*tensors, mask, scale, dropout, their_edit)
    return output


def attention_weights(query: Tensor, key: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`[batch, heads, queries, keys]`, in fp32 or better. A query that sees nothing gets zeros."""
    with torch.autocast(query.device.type, enabled=False):
        logits = scale * torch.einsum("tbhd,sbhd->bhts", widen(query), widen(by_head(key, query)))
    return logits.masked_fill(~visible, torch.finfo(logits.dtype).min).softmax(-1) * visible


def _attend_alike(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float, edit: Edit | None
) -> Tensor:
    site = edit and edit.value_site
    projection = Projection.of(edit) if edit else Projection()
    # Neither a kernel's dropout nor an unknown device's kernel tells what became of the diagonal.
    unfused = site == VALUE_EXCLUDE_SELF and (dropout > 0 or query.device.type not in ("cpu", "cuda"))
    outputs = []
    for block in mask.blocks(query.device, explicit=unfused or site == DROP_DIAGONAL):
        (q, k, v), visible = block.take(query, key, value), block.visible
        if visible is not None and unfused:
            output = _exclude_self_unfused(q, k, v, visible, scale, dropout, projection)
        elif visible is not None and site == DROP_DIAGONAL:
            output = plain_attention(q, k, v, _without_diagonal(visible), scale, dropout)
        elif site == VALUE_EXCLUDE_SELF:
            output = edited_attention(q, k, v, torch_kernel(q, k, scale, visible), projection, True)
        elif site == VALUE_FULL:
            output = edit_value(plain_attention(q, k, v, visible, scale, dropout), own(v, q), projection)
        else:
            output = plain_attention(q, k, v, visible, scale, dropout)
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _exclude_self_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    dropout: float,
    projection: Projection,
) -> Tensor:
    weights = torch.nn.functional.dropout(attention_weights(query, key, visible, scale), dropout)
    weights, value = weights.to(value.dtype), by_head(value, query)
    output = torch.einsum("bhts,sbhd->tbhd", weights, value)
    self_message = _diagonal(weights).permute(2, 0, 1).unsqueeze(-1) * own(value, query)
    return self_message + edit_value(output - self_message, own(value, query), projection)


def _without_diagonal(visible: Tensor) -> Tensor:
    """A token that sees only itself keeps doing so."""
    others = visible.clone()
    _diagonal(others).fill_(False)
    # Bytes, because a CPU takes many times longer over `any` of booleans.
    _diagonal(others).copy_(_diagonal(visible) & (others.view(torch.uint8).amax(-1) == 0))
    return others


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(matrix.size(-1) - matrix.size(-2), -2, -1)
