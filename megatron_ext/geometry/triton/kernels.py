"""Define the three kernels, in the notation of `projection.py`. `y` is the update and `r` its reference.

The residual sites are the case of one head, with a `bias`, and with `add` = 1 to add the stream back.
A tensor that a case does not need is None, and its code is compiled away. Each element of an output is
written by one program, so there are no atomics and every run gives the same bits.

Under the joint scope a token's sums come first. Where other ranks hold some of the heads, a kernel is
launched twice: without its outputs to write this rank's sums, and after the all-reduce with SUMMED.
"""

# Triton gives the annotations of a kernel a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .. import projection
from .tiles import dot, load, locate, store

MIN_SQUARED_NORM = tl.constexpr(projection.MIN_SQUARED_NORM)


@triton.jit
def forward(
    tiling,
    update,
    bias,
    reference,
    query,
    key,
    lse,
    sums,
    weights,
    edited,
    scale,
    perp,
    shift,
    add,
    JOINT: tl.constexpr,
    SUMMED: tl.constexpr,
):
    """Compute the edit.

    `sums` gets `(y − a·r)·r` for each head, or under JOINT its total and that of `r·r`.
    """
    tokens, group = locate(tiling)
    r = load(reference, tokens, group)
    k = load(key, tokens, group)
    if SUMMED:
        overlap, norm = load(sums, tokens, 0), load(sums, tokens, 1)
    elif JOINT:
        partial = tl.zeros((tiling.token_block, tiling.group_block, 1), tl.float32)
        for member in range(tiling.per_group):
            head = group * tiling.per_group + member
            y = load(update, tokens, head)
            a = _self_weight(query, k, lse, scale, tokens, head)
            partial += dot(y, r) - a * dot(r, r)
            store(weights, tokens, head, a)
        overlap = tl.sum(partial, 1, keep_dims=True)
        norm = tl.sum(dot(r, r), 1, keep_dims=True) * tiling.per_group
        store(sums, tokens, 0, overlap)
        store(sums, tokens, 1, norm)
        tl.debug_barrier()  # other threads than the one that stored a weight are about to load it

    if edited is not None:
        for member in range(tiling.per_group):
            head = group * tiling.per_group + member
            y = load(update, tokens, head) + load(bias, tokens, head)
            if JOINT:
                a = load(weights, tokens, head)
            else:
                a = _self_weight(query, k, lse, scale, tokens, head)
                norm = dot(r, r)
                overlap = dot(y, r) - a * norm
                store(sums, tokens, head, overlap)
                store(weights, tokens, head, a)
            c = (1 - perp) * a + shift * (overlap / tl.maximum(norm, MIN_SQUARED_NORM)) + add
            store(edited, tokens, head, perp * y + c * r)


@triton.jit
def backward(
    tiling,
    grad,
    kept,
    bias,
    reference,
    sums,
    weights,
    grad_sums,
    d_update,
    d_reference,
    kernel_output,
    d_logit,
    loan,
    perp,
    shift,
    add,
    largest_move,
    smallest,
    KEPT_IS_EDITED: tl.constexpr,
    JOINT: tl.constexpr,
    SUMMED: tl.constexpr,
):
    """Compute the edit's gradients.

    `grad_sums` carries the total of `g·r` through the all-reduce. `loan` gets `Loan.coefficients`.
    """
    tokens, group = locate(tiling)
    r = load(reference, tokens, group)
    if SUMMED:
        total = load(grad_sums, tokens, 0)
    elif JOINT:
        partial = tl.zeros((tiling.token_block, tiling.group_block, 1), tl.float32)
        for member in range(tiling.per_group):
            partial += dot(load(grad, tokens, group * tiling.per_group + member), r)
        total = tl.sum(partial, 1, keep_dims=True)
        store(grad_sums, tokens, 0, total)

    if d_update is not None:
        d_r = tl.zeros_like(r)
        for member in range(tiling.per_group):
            head = group * tiling.per_group + member
            g = load(grad, tokens, head)
            y = load(kept, tokens, head) + load(bias, tokens, head)
            a = load(weights, tokens, head)
            overlap = load(sums, tokens, 0 if JOINT else head)
            along, own_norm = dot(g, r), dot(r, r)
            if JOINT:
                norm = load(sums, tokens, 1)
            else:
                total, norm = along, own_norm
            alpha = overlap / tl.maximum(norm, MIN_SQUARED_NORM)
            beta = shift * total / tl.maximum(norm, MIN_SQUARED_NORM)
            c = (1 - perp) * a + shift * alpha + add
            if KEPT_IS_EDITED:
                y = (y - c * r) * (1 / perp)
            if loan is not None:
                undone = tl.where(norm < MIN_SQUARED_NORM, c, 0.0)
                store(loan, tokens, head, undone)
                store(kept, tokens, head, y, undone != 0)
            pull = tl.where(norm >= MIN_SQUARED_NORM, alpha, 0.0) + a
            d_r += c * g + beta * y - 2 * beta * pull * r
            d_y = perp * g + beta * r
            if weights is not None:
                d_self = a * ((1 - perp) * along - beta * own_norm)
                store(d_logit, tokens, head, d_self)
                y, d_y = _carry_lse_grad(y, d_y, -d_self, largest_move, smallest, d_update)
            store(d_update, tokens, head, d_y)
            store(kernel_output, tokens, head, y)
        store(d_reference, tokens, group, d_r)


@triton.jit
def add_own_grads(
    tiling, own_d_value, d_logit, query, key, d_query, d_key, d_value, loan, lent, value, scale
):
    """Add the edit's gradients to attention's dq, dk and dv, and end the loan.

    `lent` and `value` are touched only in the very few rows that `loan` marks.
    """
    tokens, group = locate(tiling)
    store(d_value, tokens, group, load(d_value, tokens, group) + load(own_d_value, tokens, group))
    if loan is not None:
        end_loan(tiling, tokens, group, loan, lent, value)
    if d_logit is not None:
        k = load(key, tokens, group)
        d_k = load(d_key, tokens, group)
        for member in range(tiling.per_group):
            head = group * tiling.per_group + member
            d_dot = scale * load(d_logit, tokens, head)
            d_k += d_dot * load(query, tokens, head)
            store(d_query, tokens, head, load(d_query, tokens, head) + d_dot * k)
        store(d_key, tokens, group, d_k)


@triton.jit
def end_loan(tiling, tokens, group, loan, lent, value):
    # Unrolled, this loop's addresses would spill out of the registers.
    for member in tl.range(tiling.per_group, loop_unroll_factor=1, disable_licm=True):
        head = group * tiling.per_group + member
        c = load(loan, tokens, head)
        edited = load(lent, tokens, head, c != 0) + c * load(value, tokens, group, c != 0)
        store(lent, tokens, head, edited, c != 0)


@triton.jit
def _self_weight(query, k, lse, scale, tokens, head):
    if query is None:
        a = 0.0
    else:
        q, log_total = load(query, tokens, head), load(lse, tokens, head)
        a = tl.exp(scale * dot(q, k) - log_total)
    return a


@triton.jit
def _carry_lse_grad(o, d_o, d_lse, largest_move, smallest, destination):
    """`O'`, and dO with its vanishing rows lifted. See `substitute_limits`."""
    # Attention's backward will see dO rounded, so the substitute is built from that.
    d_o = d_o.to(destination.data.dtype.element_ty).to(tl.float32)
    direction = d_o * (
        1 / tl.maximum(tl.max(tl.abs(d_o), 2, keep_dims=True), smallest)
    )  # no square underflows
    vanishes = dot(direction, d_o) * largest_move < tl.abs(d_lse)
    floor = tl.maximum(tl.abs(d_lse) / (largest_move * destination.width), smallest)
    floor = floor.to(destination.data.dtype.element_ty).to(tl.float32)
    lifted = vanishes & (tl.arange(0, destination.block)[None, None, :] < destination.width)
    direction = tl.where(lifted, tl.where(d_o < 0, -1.0, 1.0), direction)
    d_o = tl.where(lifted, direction * tl.maximum(tl.abs(d_o), floor), d_o)
    return o - direction * (d_lse / tl.maximum(dot(direction, d_o), smallest)), d_o
