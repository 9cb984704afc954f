"""Attend from one new token under a value edit, in few operations, since their number sets the cost.

Tensors stay as transformers has them, `[batch, heads, tokens, dim]`. The query heads of a group stand in for
tokens, so that the kernel reads the group's keys and values once.
"""

import torch
from torch import Tensor

from ...geometry.edit import VALUE_FULL, Edit
from ...geometry.projection import Projection
from ...geometry.torch_passes import edit_groups, narrow, widen
from .masks import Mask


def can_decode(query: Tensor, key: Tensor, value: Tensor, mask: Mask, edit: Edit) -> bool:
    return (
        query.size(2) == 1
        and not (torch.is_grad_enabled() or edit.is_for_analysis_only)
        and mask.rows is None
        and (mask.visible is not None or mask.first_own_key + 1 == key.size(2))
        and query.dtype == key.dtype == value.dtype
        # Exclude-self forms its one row of weights, which must not be rounded to 16 bits.
        and (
            VALUE_FULL in edit.sites
            or (query.element_size() > 2 and not torch.is_autocast_enabled(query.device.type))
        )
    )


def decode(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, edit: Edit, projection: Projection
) -> Tensor:
    """Return the edited output, `[batch, 1, heads, dim]`."""
    batch, heads, _, dim = query.shape
    grouped = query.reshape(batch, key.size(1), -1, dim)
    own = slice(-1, None) if mask.own_keys is None else mask.own_keys
    if VALUE_FULL in edit.sites:
        weight = None
        output = torch.nn.functional.scaled_dot_product_attention(
            grouped, key, value, mask.visible, scale=scale
        )
    else:
        logits = (grouped @ key.mT).mul_(scale)
        if mask.visible is not None:
            logits = logits.where(mask.visible, torch.finfo(logits.dtype).min)
        weights = logits.softmax(-1)
        output, weight = weights @ value, weights[..., own]
    edited = edit_groups(widen(output), widen(value[:, :, own]), weight, projection)[0]
    return narrow(edited, output).reshape(batch, 1, heads, -1)
