"""A stand-in for the `flash_attn` package, which NVIDIA's container has beside cuDNN.

TE picks it for `--attention-backend flash`, where cuDNN has no kernel, and on GPUs before Hopper.
"""

import itertools

import torch

from tests.support.on_te.binary.flash_math import Attention, new_rng_state
from tests.support.on_te.binary.memory import (
    SIXTEEN_BITS,
    kernel,
    require,
    require_contiguous,
    require_dtype,
    require_offsets,
    uninitialised,
)

__version__ = "2.7.4"


def flash_attn_func(q, k, v, dropout_p=0.0, **settings):
    """For `[batch, tokens, heads, dim]`."""
    return _Function.apply(q, k, v, (), _settings(q, dropout_p, **settings))


def flash_attn_varlen_func(q, k, v, q_offsets, k_offsets, longest_q, longest_k, dropout_p=0.0, **settings):
    """For packed `[tokens, heads, dim]`."""
    packing = q_offsets, k_offsets, longest_q, longest_k
    return _Function.apply(q, k, v, packing, _settings(q, dropout_p, **settings))


def _settings(q, dropout_p, softmax_scale=None, window_size=(-1, -1), **others):
    return others | {
        "dropout_p": dropout_p,
        "softmax_scale": q.size(-1) ** -0.5 if softmax_scale is None else softmax_scale,
        "window_size_left": window_size[0],
        "window_size_right": window_size[1],
    }


class _Function(torch.autograd.Function):
    """Like the real one, it saves the output and returns a view of it."""

    @staticmethod
    def forward(ctx, q, k, v, packing, settings):
        output, lse, _, rng_state = _flash_attn_varlen_forward(q, k, v, *packing, **settings)
        ctx.save_for_backward(q, k, v, output, lse, *packing[:2], rng_state)
        ctx.longest, ctx.settings = packing[2:], settings
        return output[..., : q.size(-1)]

    @staticmethod
    def backward(ctx, d_output):
        q, k, v, output, lse, *offsets, rng_state = ctx.saved_tensors
        gradients = [torch.full_like(x, torch.nan) for x in (q, k, v)]
        _flash_attn_varlen_backward(
            d_output,
            q,
            k,
            v,
            output,
            lse,
            *gradients,
            *offsets,
            *ctx.longest,
            rng_state=rng_state,
            **ctx.settings,
        )
        return *gradients, None, None


@kernel
def _flash_attn_varlen_forward(q, k, v, *packing, **settings):
    """Without `packing`, the tensors are batches."""
    rng_state = new_rng_state() if settings["dropout_p"] else torch.zeros(2, dtype=torch.int64)
    attention = _attention(q, k, v, rng_state, **settings)
    output = torch.full_like(q, torch.nan)
    lse = uninitialised(_statistics_shape(q), torch.float32)
    for index, (rows, columns) in enumerate(_sequences(q, k, *packing)):
        output.data[rows], row_lse, _ = attention.forward(index, q[rows], k[columns], v[columns])
        _statistics(lse, rows).copy_(row_lse.nan_to_num(torch.nan, torch.inf, neginf=torch.inf))
    return output, lse, torch.empty(0), rng_state


@kernel
def _flash_attn_varlen_backward(d_output, q, k, v, output, lse, d_q, d_k, d_v, *packing, **settings):
    rng_state = settings.pop("rng_state", None)
    require_dtype([q.dtype], d_output, output, d_q, d_k, d_v)
    require(q.shape == output.shape == d_output.shape == d_q.shape, "the output does not fit the queries")
    require(all(x.stride(-1) == 1 for x in (d_q, d_k, d_v)), "a gradient's channels must be contiguous")
    require_dtype([torch.float32], lse)
    require_contiguous(lse)
    require(lse.shape == _statistics_shape(q), f"a log-sum-exp of {lse.shape} for queries of {q.shape}")
    attention = _attention(q, k, v, rng_state if settings["dropout_p"] else [0], **settings)
    for index, (rows, columns) in enumerate(_sequences(q, k, *packing)):
        d_q.data[rows], d_k.data[columns], d_v.data[columns], _ = attention.backward(
            index, q[rows], k[columns], v[columns], output[rows], d_output[rows], _statistics(lse, rows)
        )


_flash_attn_forward, _flash_attn_backward = _flash_attn_varlen_forward, _flash_attn_varlen_backward


def _attention(
    q, k, v, rng_state, *, dropout_p, softmax_scale, causal=False, window_size_left=-1, window_size_right=-1,
    softcap=0.0, alibi_slopes=None, deterministic=False, return_softmax=False, block_table=None,
):  # fmt: skip
    if softcap or alibi_slopes is not None or return_softmax or block_table is not None:
        raise NotImplementedError("The stand-in for flash-attn has only plain, causal and windowed attention")
    require_dtype(SIXTEEN_BITS, q, k, v)
    require(k.shape == v.shape and q.size(-1) == k.size(-1), "q, k and v must have one head size")
    require(q.size(-1) % 8 == 0 and q.size(-1) <= 256, f"cannot take heads of size {q.size(-1)}")
    require(q.size(-2) % k.size(-2) == 0, "query heads must be a multiple of key heads")
    window = window_size_left, 0 if causal else window_size_right
    return Attention(
        softmax_scale, window, aligned_at_the_end=True, dropout=dropout_p, seed=int(rng_state[0])
    )


def _sequences(q, k, *packing):
    """The index of each sequence's queries, and that of its keys."""
    require(q.dim() == k.dim() == (3 if packing else 4), f"cannot take queries of {q.shape}")
    if not packing:
        return [(index, index) for index in range(len(q))]
    sides = []
    for x, offsets, longest in zip((q, k), packing[:2], packing[2:], strict=True):
        require_offsets(offsets)
        require(offsets[-1] <= len(x) and offsets.diff().max() <= longest, f"{offsets} do not fit {x.shape}")
        sides.append(list(itertools.starmap(slice, itertools.pairwise(offsets.tolist()))))
    return zip(*sides, strict=True)


def _statistics_shape(q):
    """`[batch, heads, tokens]`, or `[heads, tokens]`."""
    return (*q.shape[:-3], q.size(-2), q.size(-3))


def _statistics(lse, rows):
    return lse.data[:, rows] if isinstance(rows, slice) else lse.data[rows]
