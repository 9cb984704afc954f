"""`Passes` on the Triton kernels: allocate the outputs, and split the joint scope at its all-reduce."""

from functools import partial

import torch
from torch import Tensor

from ..projection import Diagonal, Projection, ValueGrads
from . import operators

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_WIDTH = 16384
"""A row stays in one program's registers between its sum and its use."""


def supports(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.size(-1) <= MAX_WIDTH


def value_forward(
    output: Tensor, value: Tensor, projection: Projection, diagonal: Diagonal | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    heads = output.size(-2)
    if heads % value.size(-2) or output.size(-1) != value.size(-1):
        raise ValueError(f"Values of shape {tuple(value.shape)} do not fit outputs of {tuple(output.shape)}.")
    edited, sums = _like(output), _scalars(output, 2 if projection.joint else heads)
    weights = None if diagonal is None else _scalars(output, heads)
    run = partial(
        operators.edit_forward,
        output,
        value,
        sums,
        projection.perp_scale,
        projection.shift,
        weights=weights,
        joint=projection.joint,
    )
    if diagonal is not None:
        query, key, lse, scale = diagonal
        run = partial(run, query=query, key=key, lse=lse.unsqueeze(-1), logit_scale=scale)
    if _spans_ranks(projection):
        run(None)  # no output yet
        projection.sum_over_ranks(sums)
    run(edited, summed=_spans_ranks(projection))
    return edited, (sums,) if weights is None else (sums, weights)


def value_backward(
    grad: Tensor,
    kept: Tensor,
    value: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    kept_is_edited: bool,
) -> ValueGrads:
    weights = saved[1] if len(saved) > 1 else None
    run = partial(
        operators.edit_backward, grad, kept, value, saved[0], projection.perp_scale, projection.shift
    )
    grad_sums = None
    if _spans_ranks(projection):
        grad_sums = _scalars(kept, 1)
        run(None, None, None, None, grad_sums, joint=True)  # no outputs yet
        projection.sum_over_ranks(grad_sums)
    d_output, d_value = _like(kept), _like(value)
    rewritten = _like(kept) if kept_is_edited or weights is not None else None
    d_logit = None if weights is None else _like(weights)
    run(
        d_output,
        d_value,
        rewritten,
        d_logit,
        grad_sums,
        weights,
        kept_is_edited=kept_is_edited,
        joint=projection.joint,
        summed=grad_sums is not None,
    )
    kernel_output = kept if rewritten is None else rewritten
    return ValueGrads(d_output, d_value, kernel_output, None if d_logit is None else d_logit.squeeze(-1))


def add_own_grads(
    totals: tuple[Tensor, Tensor, Tensor], grads: ValueGrads, query: Tensor, key: Tensor, scale: float
) -> None:
    d_logit = None if grads.self_logit is None else grads.self_logit.unsqueeze(-1)
    operators.add_own_grads(grads.value, d_logit, query, key, *totals, scale)


def residual_forward(
    update: Tensor, bias: Tensor | None, stream: Tensor, projection: Projection, add: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    y, b, z = _as_one_head(update, bias, stream)
    result, sums = _like(z.squeeze(-2)), _scalars(z, 1)
    operators.edit_forward(
        y, z, sums, projection.perp_scale, projection.shift, result.unsqueeze(-2), None, bias=b, add=add
    )
    return result, (sums,)


def residual_backward(
    grad: Tensor,
    update: Tensor,
    bias: Tensor | None,
    stream: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    add: bool,
) -> tuple[Tensor, Tensor]:
    y, b, z = _as_one_head(update, bias, stream)
    d_y, d_z = _like(y), _like(z)
    outputs = d_y, d_z, None, None, None
    operators.edit_backward(
        grad.unsqueeze(-2), y, z, saved[0], projection.perp_scale, projection.shift, *outputs, bias=b, add=add
    )
    return d_y.squeeze(-2), d_z.squeeze(-2)


def _spans_ranks(projection: Projection) -> bool:
    return projection.joint and projection.group is not None


def _as_one_head(update: Tensor, bias: Tensor | None, stream: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    y, z = torch.broadcast_tensors(update, stream)
    return y.unsqueeze(-2), None if bias is None else bias.expand_as(y).unsqueeze(-2), z.unsqueeze(-2)


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _scalars(x: Tensor, count: int) -> Tensor:
    """`count` numbers in fp32 for each token of `x`, as heads of width 1."""
    return x.new_empty((*x.shape[:-2], count, 1), dtype=torch.float32)
