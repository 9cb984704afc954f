"""cuDNN's fused attention."""

from dataclasses import dataclass

import torch

from tests.support.on_te import gpu

from .backend_choice import Problem
from .enums import word
from .flash_math import Attention, new_rng_state
from .layouts import allocate, axes_of, require_layout
from .memory import (
    SIXTEEN_BITS,
    fresh,
    kernel,
    require,
    require_contiguous,
    require_dtype,
    require_offsets,
    uninitialised,
)

__all__ = ["fused_attn_bwd", "fused_attn_fwd"]


@kernel
def fused_attn_fwd(
    longest_query, longest_key, is_training, scale, dropout, set_zero, layout, o_format, scale_format,
    bias_type, mask, softmax_type, window, bottom_right, q_offsets, kv_offsets, q, k, v, dtype,
    q_padded_offsets, kv_padded_offsets, k_pages, v_pages, s_quantizer, o_quantizer, bias, sinks, generator,
    rng_elements, return_max_logit, cuda_graph,
):  # fmt: skip
    """Returns the output, the log-sum-exps, the largest logits if asked for, the RNG state, and any sinks."""
    require(k_pages is None and generator is None, "the stand-in has no paged cache and one generator")
    queries = Rows(longest_query, q_offsets, q_padded_offsets, word(mask))
    keys = Rows(longest_key, kv_offsets, kv_padded_offsets, word(mask))
    axes = _check_inputs(word(layout), q, k, v, dtype, queries, keys, word(bias_type), dropout, window)
    rng_state = new_rng_state()
    sinks = [] if word(softmax_type) == "vanilla_softmax" else [sinks]
    attention = _attention(scale, word(mask), window, bottom_right, dropout * is_training, rng_state, *sinks)
    attention.s_quantizer = s_quantizer

    o_axes = word(o_format)
    (output,) = _allocate_results(o_axes, [_reordered((*q.shape[:-1], v.size(-1)), axes[0], o_axes)], dtype)
    lse, largest = (uninitialised(queries.statistics_shape(q, axes[0]), torch.float32) for _ in range(2))
    for index in queries.indices(together=not dropout and s_quantizer is None):
        inputs = _inputs_of(index, queries, keys, axes, q, k, v)
        targets = queries.of(index, output, o_axes), *(queries.statistics(index, x) for x in (lse, largest))
        for target, values in zip(targets, attention.forward(index, *inputs), strict=True):
            target.copy_(values)
    return [output, lse, *([largest] if return_max_logit else []), rng_state, *sinks]


@kernel
def fused_attn_bwd(
    longest_query, longest_key, scale, dropout, set_zero, layout, o_format, do_format, gradients_layout,
    scale_format, do_scale_format, bias_type, mask, softmax_type, window, bottom_right, deterministic,
    q_offsets, kv_offsets, q, k, v, output, d_output, dtype, saved, q_padded_offsets, kv_padded_offsets,
    s_quantizer, dp_quantizer, gradients_quantizer, cuda_graph,
):  # fmt: skip
    """Returns the gradients of q, k, v, the bias and the sinks."""
    queries = Rows(longest_query, q_offsets, q_padded_offsets, word(mask))
    keys = Rows(longest_key, kv_offsets, kv_padded_offsets, word(mask))
    axes = _check_inputs(word(layout), q, k, v, dtype, queries, keys, word(bias_type), dropout, window)
    require_dtype([dtype], output, d_output)
    outputs = [
        (_read_output(x, order, _reordered((*q.shape[:-1], v.size(-1)), axes[0], order)), order)
        for x, order in ((output, word(o_format)), (d_output, word(do_format)))
    ]
    lse, rng_state, *rest = saved
    lse = _read_statistics(lse, queries.statistics_shape(q, axes[0]))
    sinks = [] if word(softmax_type) == "vanilla_softmax" else [rest[0]]
    attention = _attention(scale, word(mask), window, bottom_right, dropout, rng_state, *sinks)
    attention.s_quantizer, attention.dp_quantizer = s_quantizer, dp_quantizer

    d_axes = axes_of(word(gradients_layout))
    shapes = [_reordered(x.shape, *orders) for x, *orders in zip((q, k, v), axes, d_axes, strict=True)]
    gradients = _allocate_results(word(gradients_layout), shapes, dtype)
    d_sinks = 0
    for index in queries.indices(together=not dropout and s_quantizer is None):
        *results, d_sinks_here = attention.backward(
            index,
            *_inputs_of(index, queries, keys, axes, q, k, v),
            *(queries.of(index, *x) for x in outputs),
            queries.statistics(index, lse),
        )
        for target, values in zip(_inputs_of(index, queries, keys, d_axes, *gradients), results, strict=True):
            target.copy_(values)
        d_sinks = d_sinks + d_sinks_here
    return [*gradients, None, fresh(d_sinks, torch.float32, (1, len(d_sinks), 1, 1)) if sinks else None]


@dataclass
class Rows:
    """Where each sequence's queries, or its keys, lie."""

    longest: int
    offsets: torch.Tensor
    padded_offsets: torch.Tensor | None
    mask: str

    @property
    def sequences(self):
        return len(self.offsets) - 1

    def indices(self, together):
        """Sequences of one length are computed at once if they may be, which is several times as fast."""
        return [slice(None)] if together and "padding" not in self.mask else range(self.sequences)

    def check(self, x, axes):
        require_offsets(self.offsets)
        if "padding" in self.mask:
            lengths = self.offsets.diff()
            require(0 <= lengths.min() <= lengths.max() <= self.longest, f"{lengths} in {self.longest} rows")
        if axes == "thd":
            require(self.padded_offsets is not None, "packed sequences need padded offsets")
            require_offsets(self.padded_offsets)
            require(
                len(self.padded_offsets) == len(self.offsets), "the two lists of offsets differ in length"
            )
            ends = self.padded_offsets[:-1] + self.offsets.diff()
            require(ends.max() <= len(x), f"the offsets name {ends.max()} tokens, of {len(x)}")
        else:
            sizes = x.size(axes.index("s")), x.size(axes.index("b"))
            require(sizes == (self.longest, self.sequences), f"{x.shape} is not the batch that was described")

    def of(self, index, x, axes):
        """The memory of one sequence, as `[tokens, heads, dim]`."""
        if axes == "thd":
            return x.data.narrow(0, int(self.padded_offsets[index]), self._length(index))
        return x.data.permute([axes.index(axis) for axis in "bshd"])[index, : self._length(index)]

    def statistics_shape(self, q, axes):
        heads = q.size(axes.index("h"))
        by_token = axes == "thd" and gpu.HOPPER <= gpu.capability() < gpu.RTX_BLACKWELL
        return (len(q), heads, 1) if by_token else (self.sequences, heads, self.longest, 1)

    def statistics(self, index, x):
        """The memory of one sequence's statistics, as `[heads, tokens]`."""
        return self.of(index, x, "thd" if x.dim() == 3 else "bhsd")[..., 0].mT

    def _length(self, index):
        return int(self.offsets[index + 1] - self.offsets[index]) if "padding" in self.mask else self.longest


def _check_inputs(layout, q, k, v, dtype, queries, keys, bias, dropout, window):
    """Returns the order of each input's axes."""
    require_dtype(SIXTEEN_BITS, q, k, v)
    require_dtype([dtype], q)
    require_layout(layout, q, k, v)
    require(q.size(-1) == k.size(-1) and k.shape[:-1] == v.shape[:-1], "q, k and v do not fit each other")
    require(queries.sequences == keys.sequences, "queries and keys differ in the number of sequences")
    axes = axes_of(layout)
    heads = q.size(axes[0].index("h")), k.size(axes[1].index("h"))
    sizes = *heads, queries.longest, keys.longest, q.size(-1), v.size(-1)
    objection = Problem(dtype, layout, bias, queries.mask, dropout, *sizes, tuple(window)).objection()
    require(not objection, f"cuDNN has no kernel, because {objection}")
    queries.check(q, axes[0])
    keys.check(k, axes[1])
    return axes


def _read_output(x, axes, shape):
    """Only its pointer is used, so heads and their channels may be flattened."""
    require_contiguous(x)
    require(x.numel() == torch.Size(shape).numel(), f"{x.shape} is not an output of {shape}")
    require_layout(axes, x.view(shape))
    return x.view(shape)


def _read_statistics(lse, shape):
    require_dtype([torch.float32], lse)
    require_contiguous(lse)
    require(lse.shape[: len(shape) - 1] == shape[:-1], f"statistics of {lse.shape} would be read as {shape}")
    return lse.view(shape)


def _attention(scale, mask, window, bottom_right, dropout, rng_state, *sinks):
    require_dtype([torch.int64], rng_state)
    for x in sinks:
        require(x is not None, "this softmax needs its sinks")
        require_dtype([torch.float32], x)
    back, ahead = window
    at_the_end = "bottom_right" in mask or (bottom_right and "causal" not in mask)
    return Attention(
        scale, (back, 0 if "causal" in mask else ahead), at_the_end, dropout, int(rng_state[0]), *sinks
    )


def _inputs_of(index, queries, keys, axes, *qkv):
    return [rows.of(index, x, order) for rows, x, order in zip((queries, keys, keys), qkv, axes, strict=True)]


def _allocate_results(layout, shapes, dtype):
    """Packed results are zeroed first, and the others are not."""
    results = allocate(layout, shapes, dtype)
    for x, axes in zip(results, axes_of(layout), strict=True):
        if axes == "thd":
            x.data.zero_()
    return results


def _reordered(shape, axes, wanted_axes):
    require(sorted(axes) == sorted(wanted_axes), f"{axes} cannot be written as {wanted_axes}")
    return [shape[axes.index(axis)] for axis in wanted_axes]
