"""Compute the definitions plainly, with the whole attention matrix and autograd's own backward.

Nothing here is shared with the fast paths, which are checked against it.
"""

import torch
from torch import Tensor


def edit(update: Tensor, reference: Tensor, parallel_scale: float, perp_scale: float) -> Tensor:
    """Scale the parts of `update` along and across `reference`, on the last dimension."""
    squared_norm = (reference * reference).sum(-1, keepdim=True).clamp_min(1e-12)
    parallel = (update * reference).sum(-1, keepdim=True) / squared_norm * reference
    return parallel_scale * parallel + perp_scale * (update - parallel)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    site: str | None = None,
    parallel_scale: float = 0.0,
    perp_scale: float = 1.0,
    scope: str = "head",
    visible: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention on `[sequence, batch, heads, dim]`, edited at a value site; causal unless given a mask."""
    length, repeats = query.size(0), query.size(2) // key.size(2)
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    if visible is None:
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    logits = scale * torch.einsum("tbhd,sbhd->bhts", query, key)
    logits = logits.masked_fill(~visible, float("-inf"))
    if sinks is not None:  # one more key for each head, which has no value
        logits = torch.cat([logits, sinks.view(-1, 1, 1).expand(*logits.shape[:-1], 1)], -1)
    weights = logits.softmax(-1)[..., : key.size(0)]
    output = torch.einsum("bhts,sbhd->tbhd", weights, value)
    if site is None:
        return output
    self_message = torch.einsum("bhtt,tbhd->tbhd", weights, value)
    kept = {"value-full": torch.zeros_like(output), "value-exclude-self": self_message}[site]
    first = {"head": -1, "joint": -2}[scope]
    edited = edit((output - kept).flatten(first), value.flatten(first), parallel_scale, perp_scale)
    return kept + edited.reshape(output.shape)
