"""Define the kernels between the QKV projection and attention, in the notation of `qkv/passes.py`.

A query or key head is held as a pair of half rows, `(low, high)`, so that a rotation needs no shuffle.
Channels beyond the rotated ones are paired up too, and turned by an angle of zero. As in `kernels.py`, a
tensor that a case does not need is None, and there are no atomics.
"""

# Triton gives the annotations of a kernel a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .kernels import MIN_SQUARED_NORM, end_loan
from .tiles import dot, load, locate, store

# These change with each packed batch, and must not make Triton compile again in the middle of a run.
COUNTS = ("positions", "sequences")


@triton.jit(do_not_specialize=COUNTS)
def split(
    tiling,
    mixed,
    query,
    key,
    value,
    self_dots,
    raw_query,
    raw_key,
    query_gain,
    key_gain,
    epsilon,
    gain_offset,
    angles,
    starts,
    positions,
    sequences,
    ranks,
    rank,
    ROTATED: tl.constexpr,
):
    """Split `mixed` into q, k and v, and normalise and rotate q and k.

    `raw_query` and `raw_key` get the norms' inputs.
    """
    tokens, group = locate(tiling)
    first, pairs = group * (tiling.per_group + 2), _pairs(key, ROTATED)
    store(value, tokens, group, load(mixed, tokens, first + tiling.per_group + 1))
    cos, sin = _rotation(key, tokens, angles, starts, positions, sequences, ranks, rank, ROTATED)

    k = _load(mixed, tokens, first + tiling.per_group, pairs)
    if key_gain is not None:
        _store(raw_key, tokens, group, k, pairs)
        k = _times(_scaled(k, _inverse_rms(k, key, epsilon)), _gain(key_gain, gain_offset, pairs))
    k = _rounded(_turn(k, cos, sin), key)
    _store(key, tokens, group, k, pairs)
    for member in tl.range(tiling.per_group, loop_unroll_factor=1):
        head = group * tiling.per_group + member
        q = _load(mixed, tokens, first + member, pairs)
        if query_gain is not None:
            _store(raw_query, tokens, head, q, pairs)
            q = _times(_scaled(q, _inverse_rms(q, key, epsilon)), _gain(query_gain, gain_offset, pairs))
        q = _rounded(_turn(q, cos, sin), query)
        _store(query, tokens, head, q, pairs)
        store(self_dots, tokens, head, _dot(q, k))


@triton.jit
def factor(tiling, grad, lent, reference, sums, d_output, loan, own_c, own_b):
    """`kernels.backward` for `FactoredGrads`. It touches `lent` only in rows whose `v·v` is clamped."""
    tokens, head = locate(tiling)
    g, v = load(grad, tokens, head), load(reference, tokens, head)
    norm = dot(v, v)
    c = -load(sums, tokens, head) / tl.maximum(norm, MIN_SQUARED_NORM)
    b = -dot(g, v) / tl.maximum(norm, MIN_SQUARED_NORM)
    undone = tl.where(norm < MIN_SQUARED_NORM, c, 0.0)
    store(d_output, tokens, head, g + b * v)
    store(lent, tokens, head, load(lent, tokens, head, undone != 0) - c * v, undone != 0)
    store(loan, tokens, head, undone)
    store(own_c, tokens, head, c)
    store(own_b, tokens, head, b)


@triton.jit(do_not_specialize=COUNTS)
def join(
    tiling,
    d_mixed,
    d_gains,
    d_query,
    d_key,
    d_value,
    own_d_value,
    d_output,
    own_c,
    own_b,
    lent,
    value,
    loan,
    d_logit,
    query,
    key,
    scale,
    raw_query,
    raw_key,
    query_gain,
    key_gain,
    epsilon,
    gain_offset,
    angles,
    starts,
    positions,
    sequences,
    ranks,
    rank,
    ROTATED: tl.constexpr,
):
    """Compute the gradient of `mixed` from the gradients of q, k and v.

    The value's own gradient arrives complete, as `own_d_value`, or factored, with `d_output`.
    """
    tokens, group = locate(tiling)
    first, pairs = group * (tiling.per_group + 2), _pairs(d_key, ROTATED)

    d_v = load(d_value, tokens, group) + load(own_d_value, tokens, group)
    if d_output is not None:
        undone = load(loan, tokens, group)
        along = undone * load(value, tokens, group, undone != 0)
        edited = load(lent, tokens, group) + along
        store(lent, tokens, group, edited, undone != 0)
        # A clamped norm is a constant, which leaves a term along v that otherwise cancels.
        d_v += load(own_c, tokens, group) * load(d_output, tokens, group)
        d_v += load(own_b, tokens, group) * (edited - 2 * along)
    elif loan is not None:
        end_loan(tiling, tokens, group, loan, lent, value)
    store(d_mixed, tokens, first + tiling.per_group + 1, d_v)

    cos, sin = _rotation(d_key, tokens, angles, starts, positions, sequences, ranks, rank, ROTATED)
    d_k, k = _load(d_key, tokens, group, pairs), _load(key, tokens, group, pairs)
    d_gain = tl.zeros_like(d_k[0]), tl.zeros_like(d_k[0])
    for member in tl.range(tiling.per_group, loop_unroll_factor=1):
        head = group * tiling.per_group + member
        d_q = _load(d_query, tokens, head, pairs)
        if d_logit is not None:
            d_dot = scale * load(d_logit, tokens, head)
            d_q = _plus(d_q, _scaled(k, d_dot))
            d_k = _plus(d_k, _scaled(_load(query, tokens, head, pairs), d_dot))
        d_q = _turn(d_q, cos, -sin)
        if query_gain is not None:
            q, gain = _load(raw_query, tokens, head, pairs), _gain(query_gain, gain_offset, pairs)
            d_q, d_head_gain = _norm_backward(d_q, q, gain, d_key, epsilon)
            d_gain = _plus(d_gain, d_head_gain)
        _store(d_mixed, tokens, first + member, d_q, pairs)
    d_k = _turn(d_k, cos, -sin)
    if key_gain is not None:
        _store_sum(d_gains, 0, d_gain, d_key, pairs)
        raw, gain = _load(raw_key, tokens, group, pairs), _gain(key_gain, gain_offset, pairs)
        d_k, d_gain = _norm_backward(d_k, raw, gain, d_key, epsilon)
        _store_sum(d_gains, 1, d_gain, d_key, pairs)
    _store(d_mixed, tokens, first + tiling.per_group, d_k, pairs)


@triton.jit
def _rotation(view, tokens, angles, starts, positions, sequences, ranks, rank, ROTATED: tl.constexpr):
    """The cosine and the sine for each token and pair of channels."""
    position, _, exists = tokens
    if starts is not None:
        position = _packed_position(position.to(tl.int32), starts, sequences, ranks, rank)
        position = tl.minimum(tl.maximum(position, 0), positions - 1).to(tl.int64)  # for trailing padding
    pair = tl.arange(0, view.block // 2)[None, None, :]
    return cos_and_sin(tl.load(angles + position * ROTATED + pair, exists & (pair < ROTATED // 2), other=0.0))


@triton.jit
def _packed_position(token, starts, sequences, ranks, rank):
    """`token_places.locate`, by bisection. In torch it would be a dozen launches in every layer."""
    sequence, candidates = tl.zeros_like(token), sequences
    while candidates > 1:
        later = sequence + candidates // 2
        sequence = tl.where(tl.load(starts + later) // ranks <= token, later, sequence)
        candidates -= candidates // 2
    start = tl.load(starts + sequence) // ranks
    offset, chunk = token - start, (tl.load(starts + sequence + 1) // ranks - start) // 2
    return offset + chunk * tl.where(offset < chunk, rank, 2 * ranks - 2 - rank)


@triton.jit
def cos_and_sin(angle):
    """Compute the cosine and the sine by Taylor series on [−π/2, π/2].

    CUDA's own functions keep a table for huge angles in local memory.
    """
    turns = tl.floor(angle * 0.3183098861837907 + 0.5)
    # π in three parts, so that the products are exact.
    x = tl.fma(turns, -3.140625, angle)
    x = tl.fma(turns, -9.67502593994140625e-4, x)
    x = tl.fma(turns, -1.509957990978376432e-7, x)
    s, sign = x * x, 1 - 2 * (turns - 2 * tl.floor(turns * 0.5))
    cos = 1 / 24 + s * (-1 / 720 + s * (1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600))))
    sin = 1 / 120 + s * (-1 / 5040 + s * (1 / 362880 + s * (-1 / 39916800)))
    return sign * (1 + s * (-1 / 2 + s * cos)), sign * x * (1 + s * (-1 / 6 + s * sin))


@triton.jit
def _turn(x, cos, sin):
    return x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin


@triton.jit
def _inverse_rms(x, view, epsilon):
    # The rows past a tensor's edge are zero, and must not become NaN if epsilon is zero too.
    return tl.rsqrt(tl.maximum(_dot(x, x) * (1 / view.width) + epsilon, 1e-37))


@triton.jit
def _norm_backward(grad, x, gain, view, epsilon):
    """The gradient of the norm's input, and each row's share in the gradient of its gain."""
    inverse = _inverse_rms(x, view, epsilon)
    unit, d_unit = _scaled(x, inverse), _times(grad, gain)
    across = _plus(d_unit, _scaled(unit, _dot(d_unit, unit) * (-1 / view.width)))
    return _scaled(across, inverse), _times(grad, unit)


@triton.jit
def _pairs(view, ROTATED: tl.constexpr):
    """The columns of the low and the high half, and whether each pair exists."""
    pair = tl.arange(0, view.block // 2)[None, None, :]
    if view.width == ROTATED:
        low, high = pair, pair + ROTATED // 2
    else:
        low = pair + tl.where(pair < ROTATED // 2, 0, ROTATED // 2)
        high = pair + tl.where(pair < ROTATED // 2, ROTATED // 2, view.width // 2)
        # `where` hides from Triton that the columns come in aligned runs, so it would load each alone.
        bits: tl.constexpr = (view.width // 2) | (ROTATED // 2) | 8
        run: tl.constexpr = bits & -bits  # the largest power of 2 that divides all three
        low = tl.max_contiguous(tl.multiple_of(low, [1, 1, run]), [1, 1, run])
        high = tl.max_contiguous(tl.multiple_of(high, [1, 1, run]), [1, 1, run])
    return low, high, pair < view.width // 2


@triton.jit
def _load(view, tokens, head, pairs):
    return load(view, tokens, head, pairs[2], pairs[0]), load(view, tokens, head, pairs[2], pairs[1])


@triton.jit
def _store(view, tokens, head, x, pairs):
    store(view, tokens, head, x[0], pairs[2], pairs[0])
    store(view, tokens, head, x[1], pairs[2], pairs[1])


@triton.jit
def _store_sum(sums, index, x, view, pairs):
    """Write the sum over this tile's rows to `sums[program, index]`."""
    row = sums + (tl.program_id(0).to(tl.int64) * 2 + index) * view.width
    for half in tl.static_range(2):
        rows = tl.reshape(x[half], (x[half].shape[0] * x[half].shape[1], view.block // 2))
        tl.store(row + pairs[half], tl.sum(rows, 0)[None, None, :], pairs[2])


@triton.jit
def _gain(gain, offset, pairs):
    low, high = tl.load(gain + pairs[0], pairs[2], other=0.0), tl.load(gain + pairs[1], pairs[2], other=0.0)
    return low.to(tl.float32) + offset, high.to(tl.float32) + offset


@triton.jit
def _rounded(x, view):
    """Round `x` to the dtype of `view`, as attention will see it."""
    return x[0].to(view.data.dtype.element_ty).to(tl.float32), x[1].to(view.data.dtype.element_ty).to(
        tl.float32
    )


@triton.jit
def _dot(x, y):
    return tl.sum(x[0] * y[0] + x[1] * y[1], 2, keep_dims=True)


@triton.jit
def _plus(x, y):
    return x[0] + y[0], x[1] + y[1]


@triton.jit
def _times(x, y):
    return x[0] * y[0], x[1] * y[1]


@triton.jit
def _scaled(x, by):
    return x[0] * by, x[1] * by
