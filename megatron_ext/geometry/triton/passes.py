"""Allocate the kernels' outputs and launch them, with an all-reduce between launches where needed."""

from functools import partial

import torch
from torch import Tensor

from ..projection import Diagonal, KernelNeeds, Loan, Projection, ValueGrads
from . import operators

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_WIDTH = 16384
"""The longest row that the kernels take. A row must stay in registers between its sum and its use."""


def obstacle(x: Tensor) -> str | None:
    """Why the kernels cannot take rows like those of `x`, if they cannot."""
    if x.dtype not in DTYPES:
        return "they take only bf16, fp16 and fp32"
    return f"a row is longer than {MAX_WIDTH}" if x.size(-1) > MAX_WIDTH else None


def value_forward(
    output: Tensor, value: Tensor, projection: Projection, diagonal: Diagonal | None, in_place: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    heads = output.size(-2)
    if heads % value.size(-2) or output.size(-1) != value.size(-1):
        raise ValueError(f"Values of shape {tuple(value.shape)} do not fit outputs of {tuple(output.shape)}.")
    edited = output if in_place else _like(output)
    sums = _scalars(output, 2 if projection.joint else heads)
    weights = None if diagonal is None else _scalars(output, heads)
    inputs = output, value, sums, projection.perp_scale, projection.shift
    run = partial(operators.edit_forward, *inputs, weights=weights, joint=projection.joint)
    if diagonal is not None:
        query, key, lse, scale = diagonal
        run = partial(run, query=query, key=key, lse=lse.unsqueeze(-1), logit_scale=scale)
    if projection.spans_ranks:
        run(None)  # no output yet
        projection.sum_over_ranks(sums)
    run(edited, summed=projection.spans_ranks)
    return edited, (sums,) if weights is None else (sums, weights)


def value_backward(
    grad: Tensor,
    kept: Tensor,
    value: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    kept_is_edited: bool,
    needs: KernelNeeds = KernelNeeds.OUTPUT,
) -> ValueGrads:
    weights = saved[1] if len(saved) > 1 else None
    run = partial(
        operators.edit_backward, grad, kept, value, saved[0], projection.perp_scale, projection.shift
    )
    grad_sums = None
    if projection.spans_ranks:
        grad_sums = _scalars(kept, 1)
        run(None, None, None, None, grad_sums, joint=True)  # no outputs yet
        projection.sum_over_ranks(grad_sums)
    d_output, d_value = _like(kept), _like(value)
    rewritten = loan = None
    if lends(saved, projection, kept_is_edited, needs):
        loan = Loan(kept, value, _like(saved[0]))
    elif needs is not KernelNeeds.NOTHING and (kept_is_edited or weights is not None):
        rewritten = _like(kept)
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
        loan=None if loan is None else loan.coefficients,
    )
    kernel_output = kept if rewritten is None else rewritten
    return ValueGrads(
        d_output, d_value, kernel_output, None if d_logit is None else d_logit.squeeze(-1), loan
    )


def add_own_grads(
    totals: tuple[Tensor, Tensor, Tensor],
    grads: ValueGrads,
    query: Tensor | None,
    key: Tensor | None,
    scale: float,
) -> None:
    d_query, d_key, d_value = totals
    if grads.self_logit is not None:
        d_logit = grads.self_logit.unsqueeze(-1)
        operators.add_own_grads(grads.value, d_value, d_query, d_key, d_logit, query, key, scale)
    else:
        lent, value, loan = grads.loan or (None, None, None)
        operators.add_own_grads(grads.value, d_value, None, None, lent=lent, value=value, loan=loan)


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
    kept: Tensor,
    bias: Tensor | None,
    stream: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    add: bool,
    kept_is_edited: bool = False,
) -> tuple[Tensor, Tensor]:
    y, b, z = _as_one_head(kept, bias, stream)
    d_y, d_z = _like(y), _like(z)
    inputs = grad.unsqueeze(-2), y, z, saved[0], projection.perp_scale, projection.shift
    operators.edit_backward(
        *inputs, d_y, d_z, None, None, None, bias=b, add=add, kept_is_edited=kept_is_edited
    )
    return d_y.squeeze(-2), d_z.squeeze(-2)


def lends(
    saved: tuple[Tensor, ...], projection: Projection, kept_is_edited: bool, needs: KernelNeeds
) -> bool:
    """Whether a backward pass makes a `Loan`."""
    is_full_removal = len(saved) == 1 and projection.is_removal_per_head
    return (
        is_full_removal
        and kept_is_edited
        and needs is KernelNeeds.ROW_SUMS
        and not torch.compiler.is_compiling()
    )


def _as_one_head(update: Tensor, bias: Tensor | None, stream: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    y, z = torch.broadcast_tensors(update, stream)
    return y.unsqueeze(-2), None if bias is None else bias.expand_as(y).unsqueeze(-2), z.unsqueeze(-2)


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _scalars(x: Tensor, count: int) -> Tensor:
    """`count` numbers in fp32 for each token of `x`, as heads of width 1."""
    return x.new_empty((*x.shape[:-2], count, 1), dtype=torch.float32)
