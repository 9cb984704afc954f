"""Packed sequences under context parallelism (CP).

A sequence is cut into twice as many chunks as there are ranks. A rank holds one chunk from the front, its
first half, and the mirror chunk from the back, its second half.

Log-sum-exps are `[heads, tokens]` if `packed`, and `[sequences, heads, longest]` otherwise.
"""

import itertools

import torch

from .enums import RELEASE
from .memory import FLOATS, kernel, require, require_contiguous, require_dtype, require_offsets, uninitialised

__all__ = [
    "thd_copy_valid_tokens_from_per_split_to_rank_local",
    "thd_cp_rank_order_to_sequence_order",
    "thd_get_partitioned_indices",
    "thd_grad_correction",
    "thd_out_correction",
    "thd_read_half_tensor",
    "thd_read_second_half_lse",
    "thd_second_half_lse_correction",
    "thd_sequence_order_to_cp_rank_order",
]


def positions_of_rank(length, cp_size, cp_rank):
    if cp_size == 1:
        return torch.arange(length)
    require(length % (2 * cp_size) == 0, f"{length} tokens do not make {2 * cp_size} equal chunks")
    chunk = length // (2 * cp_size)
    front = torch.arange(cp_rank * chunk, (cp_rank + 1) * chunk)
    return torch.cat([front, (length - 1 - front).flip(0)])


@kernel
def thd_get_partitioned_indices(offsets, tokens, cp_size, cp_rank):
    require(0 <= cp_rank < cp_size and tokens > 0 and tokens % (2 * cp_size) == 0, f"cannot cut {tokens}")
    rows = [start + positions_of_rank(end - start, cp_size, cp_rank) for start, end in _bounds(offsets)]
    require(offsets[-1] == tokens, f"the offsets end at {offsets[-1]}, of {tokens} tokens")
    return torch.cat(rows).int()


@kernel
def thd_sequence_order_to_cp_rank_order(x, offsets, cp_size, tokens):
    return x[_rank_order(x, offsets, cp_size, tokens)].contiguous()


@kernel
def thd_cp_rank_order_to_sequence_order(x, offsets, cp_size, tokens):
    return x[_rank_order(x, offsets, cp_size, tokens).argsort()].contiguous()


@kernel
def thd_copy_valid_tokens_from_per_split_to_rank_local(out, x, padded_offsets, offsets):
    require_contiguous(out)
    require((out.shape, out.dtype) == (x.shape, x.dtype), "the tensors differ in shape or dtype")
    for (start, _), (first, last) in zip(_bounds(padded_offsets), _bounds(offsets), strict=True):
        rows = slice(start, start + last - first)
        out.data[rows] = x[rows]


@kernel
def thd_read_half_tensor(x, offsets, which):
    source = _by_token(x)
    shape = [*x.shape[:-3], x.size(-3) // 2, *x.shape[-2:]]
    half = uninitialised(shape, x.dtype)
    for whole_rows, half_rows in _halves(offsets, which):
        _by_token(half)[half_rows] = source[whole_rows]
    return half


@kernel
def thd_grad_correction(total, step, offsets, first_half, second_half):
    """Add or copy each half of `step` into `total`. If one half is "none", `step` holds only the other."""
    require_dtype(FLOATS, total, step)
    target, source = _by_token(total), _by_token(step)
    actions = first_half, second_half
    require(len(source) == len(target) // (2 if "none" in actions else 1), "the gradients differ in tokens")
    for which, action in enumerate(actions):
        for whole_rows, half_rows in _halves(offsets, which) if action != "none" else ():
            part = source[half_rows if "none" in actions else whole_rows]
            target[whole_rows] = {"add": target[whole_rows] + part, "copy": part, "zero": 0}[action]


@kernel
def thd_read_second_half_lse(lse, offsets, packed, length):
    _require_half_length(lse, length, packed)
    half = torch.zeros(*lse.shape[:-1], length)
    for index, (whole_rows, half_rows) in enumerate(_halves(offsets, 1)):
        source = _lse_of(lse, packed, index, whole_rows, second_half=True)
        _lse_of(half, packed, index, half_rows).copy_(source)
    return half


@kernel
def thd_second_half_lse_correction(lse, step_lse, offsets, packed):
    _require_half_length(lse, step_lse.size(-1), packed)
    for index, (whole_rows, half_rows) in enumerate(_halves(offsets, 1)):
        total = _lse_of(lse, packed, index, whole_rows, second_half=True)
        total.copy_(torch.logaddexp(total, _lse_of(step_lse, packed, index, half_rows)))


def _add_step(out, step_out, lse, step_lse, offsets, second_half, packed):
    _rescale_and_add_step(out, step_out, None, lse, step_lse, offsets, second_half, packed)


def _rescale_and_add_step(out, step_out, old_lse, lse, step_lse, offsets, second_half, packed):
    """Add one step's output at its share of the softmax. With `old_lse`, first rescale what is there."""
    require_dtype(FLOATS, out, step_out)
    target, source = _by_token(out), _by_token(step_out)
    require(len(source) == len(target) // (1 + second_half), "the outputs differ in tokens")
    whole = [(slice(*bounds),) * 2 for bounds in _bounds(offsets)]
    for index, (rows, step_rows) in enumerate(_halves(offsets, 1) if second_half else whole):
        merged = _lse_of(lse, packed, index, rows, second_half)
        share = (_lse_of(step_lse, packed, index, step_rows) - merged).exp().T[..., None]
        kept = target[rows].float()
        if old_lse is not None:
            old_share = (_lse_of(old_lse, packed, index, rows, second_half) - merged).exp().T[..., None]
            kept = torch.where(kept == 0, 0, kept * old_share)
        # The kernel skips zeros, because a padding token's share is garbage.
        target[rows] = kept + torch.where(source[step_rows] == 0, 0, source[step_rows] * share)


thd_out_correction = kernel(_rescale_and_add_step if RELEASE >= (2, 21) else _add_step)


def _bounds(offsets):
    require_offsets(offsets)
    return list(itertools.pairwise(offsets.tolist()))


def _halves(offsets, which):
    """For each sequence: the rows of that half, and its rows in a tensor that holds only such halves."""
    for start, end in _bounds(offsets):
        require((end - start) % 2 == 0, f"a sequence of {end - start} tokens has no halves")
        length = (end - start) // 2
        yield slice(start + which * length, end - (1 - which) * length), slice(start // 2, end // 2)


def _rank_order(x, offsets, cp_size, tokens):
    require(len(x) == tokens, f"{len(x)} rows for {tokens} tokens")
    return torch.cat([thd_get_partitioned_indices(offsets, tokens, cp_size, r) for r in range(cp_size)])


def _by_token(x):
    """The memory of `[tokens, heads, dim]` or `[2, tokens, heads, dim]`, tokens first."""
    require_contiguous(x)
    require(x.dim() in (3, 4), f"cannot take a tensor of {x.shape}")
    require(x.size(-2) * x.size(-1) * x.element_size() % 16 == 0, "a token must be a multiple of 16 bytes")
    return x.data.movedim(-3, 0)


def _lse_of(lse, packed, index, rows, second_half=False):
    """The memory of one sequence's `[heads, rows]`."""
    require_dtype([torch.float32], lse)
    require_contiguous(lse)
    require(lse.dim() == (2 if packed else 3), f"a log-sum-exp of {lse.shape} where packed is {packed}")
    if packed:
        return lse.data[:, rows]
    length = rows.stop - rows.start
    return lse.data[index, :, second_half * length :][:, :length]


def _require_half_length(lse, length, packed):
    half = lse.size(-1) // 2
    require(length >= half if packed else length == half, f"{length} is not half of {lse.size(-1)}")
