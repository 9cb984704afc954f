"""Allocate the outputs of the kernels in `qkv_kernels.py`, and launch them."""

from typing import Any

import torch
from torch import Tensor

from ..projection import KernelNeeds, Loan, Projection, ValueGrads
from ..qkv.passes import FactoredGrads, Norm, OwnGrads, Rotary, Split
from . import passes, qkv_kernels
from .tiles import LARGE, USUAL, launch, plan


def split(mixed: Tensor, groups: int, rotary: Rotary, norm: Norm | None, with_dots: bool) -> Split:
    *tokens, rows, dim = mixed.shape
    query, key, value = (
        mixed.new_empty(*tokens, count, dim) for count in (rows - 2 * groups, groups, groups)
    )
    dots = mixed.new_empty(*query.shape[:-1], 1, dtype=torch.float32) if with_dots else None
    before_norm = () if norm is None else (torch.empty_like(query), torch.empty_like(key))
    tensors = mixed, query, key, value, dots
    launch(qkv_kernels.split, query, key, USUAL, *tensors, *_shared(rotary, norm, before_norm))
    return Split(query, key, value, dots, before_norm)


def value_backward(
    grad: Tensor,
    kept: Tensor,
    value: Tensor,
    saved: tuple[Tensor, ...],
    projection: Projection,
    kept_is_edited: bool,
    needs: KernelNeeds,
) -> ValueGrads | FactoredGrads:
    """`Passes.value_backward`, for an edit whose own gradients go to `join`.

    Writing the value's own gradient here costs a read of the edited output, and a write and a read of that
    gradient. Forming it in `join` costs a read of the edited output and of dO, which is less only where
    each head has a value of its own.
    """
    if grad.shape != value.shape or not passes.lends(saved, projection, kept_is_edited, needs):
        return passes.value_backward(grad, kept, value, saved, projection, kept_is_edited, needs)
    d_output = kept.new_empty(kept.shape)
    undone, c, b = (torch.empty_like(saved[0]) for _ in range(3))
    launch(qkv_kernels.factor, grad, value, USUAL, grad, kept, value, saved[0], d_output, undone, c, b)
    return FactoredGrads(d_output, kept, Loan(kept, value, undone), c, b)


def join(
    totals: tuple[Tensor, Tensor, Tensor],
    own: OwnGrads | None,
    rotary: Rotary,
    norm: Norm | None,
    before_norm: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor | None]:
    d_query, d_key, _ = totals
    *tokens, heads, dim = d_query.shape
    d_mixed, d_gains = d_query.new_empty(*tokens, heads + 2 * d_key.size(-2), dim), None
    # With grouped heads, each row of a tile stands for several already.
    program = LARGE if norm is not None and d_query.shape == d_key.shape else USUAL
    if norm is not None:  # a row for each program, so that the sum needs no atomics
        programs = plan(d_query, d_key, dim, program).programs
        d_gains = d_query.new_empty(programs * 2 * dim, dtype=torch.float32)
    arguments = d_mixed, d_gains, *totals, *_own_arguments(own), *_shared(rotary, norm, before_norm)
    launch(qkv_kernels.join, d_query, d_key, program, *arguments)
    return d_mixed, None if d_gains is None else d_gains.view(-1, 2, dim).sum(0)


def _own_arguments(own: OwnGrads | None) -> tuple[Any, ...]:
    """The parameters of the kernel `join` from `own_d_value` to `scale`."""
    if own is None:
        return *[None] * 10, 0.0
    grads = own.grads
    loan = grads.loan or (None, None, None)
    if isinstance(grads, FactoredGrads):
        return None, grads.output, grads.c, grads.b, *loan, None, None, None, 0.0
    d_logit = None if grads.self_logit is None else grads.self_logit.unsqueeze(-1)
    return grads.value, None, None, None, *loan, d_logit, own.query, own.key, float(own.scale)


def _shared(rotary: Rotary, norm: Norm | None, before_norm: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """The parameters with which both kernels end."""
    normalising: tuple[Any, ...] = None, None, None, None, 0.0, 0.0
    if norm is not None:
        gains = norm.query_gain.contiguous(), norm.key_gain.contiguous()
        normalising = *before_norm, *gains, float(norm.epsilon), float(norm.gain_offset)
    starts = None if rotary.starts is None else rotary.starts.contiguous()
    counts = len(rotary.angles), 1 if starts is None else len(starts) - 1
    angles = rotary.angles.contiguous().view(-1)
    return *normalising, angles, starts, *counts, rotary.ranks, rotary.rank, rotary.angles.size(1)
