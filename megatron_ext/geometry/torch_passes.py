"""Compute an edit and its gradient in plain torch, on any device.

Query heads are viewed as `[groups, heads per group]`, so that a group's `v` broadcasts and is never repeated.
These passes never lend the edited output to attention's backward. They always rebuild the true one.
"""

import torch
from torch import Tensor

from .projection import MIN_SQUARED_NORM, Diagonal, KernelNeeds, Projection, ValueGrads, substitute_limits


def value_forward(
    output: Tensor, value: Tensor, projection: Projection, diagonal: Diagonal | None, in_place: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    o, v = _by_group(output, value), _by_group(value, value)
    weight = None if diagonal is None else self_attention_weight(diagonal).view(*o.shape[:-1], 1)
    edited, saved = edit_groups(o, v, weight, projection)
    edited = edited.flatten(-3, -2)
    return output.copy_(edited) if in_place else edited.to(output.dtype).contiguous(), saved


def edit_groups(
    o: Tensor, v: Tensor, weight: Tensor | None, projection: Projection
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Edit `o`, `[..., groups, heads per group, dim]`, against its group's `v`. `weight` is `a`, if any."""
    dot, norm = _dot(o, v), _squared_norm(v)
    if weight is not None:
        dot.addcmul_(weight, norm, value=-1)
    if projection.joint:
        pair = torch.stack([dot, norm.expand_as(dot)])
        dot, norm = projection.sum_over_ranks(_sum_heads(pair)).unbind()
    alpha = dot / norm.clamp_min(MIN_SQUARED_NORM)
    if weight is None or projection.perp_scale == 1:
        edited = _scale_add(o, projection.perp_scale, v, alpha, projection.shift)
    else:
        edited = _scale_add(o, projection.perp_scale, v, _coefficient(alpha, weight, projection))
    return edited, (alpha, norm) if weight is None else (alpha, norm, weight)


def value_backward(
    grad: Tensor,
    kept: Tensor,
    value: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    kept_is_edited: bool,
    needs: KernelNeeds = KernelNeeds.OUTPUT,
) -> ValueGrads:
    alpha, norm = saved[:2]
    weight = saved[2] if len(saved) > 2 else None
    g, o, v = _by_group(grad, value), _by_group(kept, value), _by_group(value, value)
    coefficient = _coefficient(alpha, weight, projection)
    if kept_is_edited:
        o = _scale_add(o, 1 / projection.perp_scale, v, coefficient / -projection.perp_scale)

    along = _dot(g, v)
    total = projection.sum_over_ranks(_sum_heads(along).contiguous()) if projection.joint else along
    beta = projection.shift * total / norm.clamp_min(MIN_SQUARED_NORM)
    d_output = _scale_add(g, projection.perp_scale, v, beta).flatten(-3, -2).to(kept.dtype).contiguous()

    pull = alpha * (norm >= MIN_SQUARED_NORM)
    if weight is not None:
        pull = pull + weight
    d_value = _sum_group((g * coefficient).addcmul_(o, beta))
    d_value.addcmul_(v, _sum_group((beta * pull).expand_as(along)), value=-2)

    kernel_output, d_logit = o.flatten(-3, -2), None
    if weight is not None:
        own_norm = _squared_norm(v) if projection.joint else norm
        d_logit = (weight * ((1 - projection.perp_scale) * along - beta * own_norm)).flatten(-3)
        kernel_output = _carry_lse_grad(kernel_output, d_output, -d_logit.unsqueeze(-1))
    rewritten = needs is not KernelNeeds.NOTHING and (kept_is_edited or weight is not None)
    kernel_output = kernel_output.to(kept.dtype).contiguous() if rewritten else kept
    return ValueGrads(d_output, d_value.squeeze(-2).to(value.dtype), kernel_output, d_logit)


def add_own_grads(
    totals: tuple[Tensor, Tensor, Tensor],
    grads: ValueGrads,
    query: Tensor | None,
    key: Tensor | None,
    scale: float,
) -> None:
    d_query, d_key, d_value = totals
    d_value.add_(grads.value)
    if grads.self_logit is not None:
        assert query is not None and key is not None
        d_dot = _by_group(scale * grads.self_logit.unsqueeze(-1), key)
        d_query.unflatten(-2, (key.size(-2), -1)).addcmul_(_by_group(key, key), d_dot)
        if query.size(-2) == key.size(-2):
            d_key.addcmul_(query, d_dot.squeeze(-2))
        else:
            d_key.add_((_by_group(query, key) * d_dot).sum(-2))


def residual_forward(
    update: Tensor, bias: Tensor | None, stream: Tensor, projection: Projection, add: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    y, z = _biased(update, bias), widen(stream)
    norm = _squared_norm(z)
    alpha = _dot(y, z) / norm.clamp_min(MIN_SQUARED_NORM)
    coefficient, factor = (projection.shift * alpha + 1, 1.0) if add else (alpha, projection.shift)
    return narrow(_scale_add(y, projection.perp_scale, z, coefficient, factor), stream), (alpha, norm)


def residual_backward(
    grad: Tensor,
    kept: Tensor,
    bias: Tensor | None,
    stream: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    add: bool,
    kept_is_edited: bool = False,
) -> tuple[Tensor, Tensor]:
    alpha, norm = saved
    g, y, z = widen(grad), _biased(kept, bias), widen(stream)
    coefficient = projection.shift * alpha + float(add)
    if kept_is_edited:
        y = _scale_add(y, 1 / projection.perp_scale, z, coefficient / -projection.perp_scale)
    beta = projection.shift * _dot(g, z) / norm.clamp_min(MIN_SQUARED_NORM)
    d_update = _scale_add(g, projection.perp_scale, z, beta)
    d_stream = (g * coefficient).addcmul_(y, beta)
    d_stream.addcmul_(z, beta * alpha * (norm >= MIN_SQUARED_NORM), value=-2)
    return d_update.to(kept.dtype), d_stream.to(stream.dtype)


def self_attention_weight(diagonal: Diagonal) -> Tensor:
    """`a`, as `[..., heads]`. The logit is in fp32 or better, as it is subtracted from `lse` and raised."""
    key = diagonal.key
    dot = _dot(_by_group(diagonal.query, key), _by_group(key, key)).flatten(-3)
    return torch.exp(diagonal.scale * dot - diagonal.lse).contiguous()


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that sums are taken in: fp32, or fp64 for fp64."""
    return x if x.dtype.itemsize >= 4 else x.float()


def narrow(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the dtype of `like`. Even an idle cast shows in the time of a decoding step."""
    return x if x.dtype == like.dtype else x.to(like.dtype)


def _carry_lse_grad(output: Tensor, d_output: Tensor, d_lse: Tensor) -> Tensor:
    """Return the substitute output `O'`, and raise vanishing rows of `d_output` in place.

    See `substitute_limits`.
    """
    largest_move, smallest = substitute_limits(d_output.dtype)
    d_o = widen(d_output)
    size = d_o.abs()
    direction = d_o / size.amax(-1, keepdim=True).clamp_min(smallest)  # so that no square underflows
    vanishes = _dot(direction, d_o) * largest_move < d_lse.abs()
    floor = (d_lse.abs() / (largest_move * d_o.size(-1))).clamp_min(smallest).to(d_output.dtype)
    d_o = torch.maximum(size, floor * vanishes).copysign_(d_o)
    d_output.copy_(d_o)
    direction = torch.where(vanishes, d_o.sign(), direction)
    return torch.addcmul(output, direction, d_lse / _dot(direction, d_o).clamp_min(smallest), value=-1)


def _coefficient(alpha: Tensor, weight: Tensor | None, projection: Projection) -> Tensor:
    coefficient = projection.shift * alpha
    if weight is None or projection.perp_scale == 1:
        return coefficient
    return coefficient + (1 - projection.perp_scale) * weight


def _scale_add(x: Tensor, x_scale: float, r: Tensor, r_scale: Tensor, factor: float = 1.0) -> Tensor:
    if x_scale == 1:
        return torch.addcmul(x, r, r_scale, value=factor)
    return (x * x_scale).addcmul_(r, r_scale, value=factor)


def _biased(update: Tensor, bias: Tensor | None) -> Tensor:
    return widen(update) if bias is None else widen(update) + bias


def _by_group(x: Tensor, per_group: Tensor) -> Tensor:
    return widen(x).unflatten(-2, (per_group.size(-2), -1))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    # Not vecdot or einsum, which autocast would run in 16 bits.
    return (a * b).sum(-1, keepdim=True)


def _squared_norm(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, 2, -1, True)
    return norm * norm


def _sum_heads(x: Tensor) -> Tensor:
    return x.sum((-3, -2), keepdim=True)


def _sum_group(x: Tensor) -> Tensor:
    return x if x.size(-2) == 1 else x.sum(-2, keepdim=True)
