"""The dense reference for batches with padding, in the shapes that Transformer Engine returns."""

import itertools

import torch

from megatron_ext.geometry import reference
from megatron_ext.geometry.torch_attention import causal_mask
from tests.support.numerics import SCALE


def cumulative(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def dense(scales=(0, 1), scope="head", window=None, site="value-exclude-self"):
    def function(q, k, v, *sinks):
        visible = causal_mask(len(q), len(k), q.device, window)
        return reference.attention(q, k, v, SCALE, site, *scales, scope, visible, *sinks).flatten(-2)

    return function


def packed(lengths, slots, **settings):
    """Each sequence on its own, at the start of its slot, with zeros for the padding."""

    def function(q, k, v, *sinks):
        output = q.new_zeros(len(q), q.size(1) * v.size(2))
        for start, length in zip(cumulative(slots).tolist(), lengths, strict=False):
            rows = slice(start, start + length)
            if length:
                output[rows] = dense(**settings)(*(x[rows, None] for x in (q, k, v)), *sinks)[:, 0]
        return output

    return function


def with_sinks(attention):
    """`attention`, with its learnt sinks as a fourth input."""

    def function(q, k, v, sinks, **arguments):
        return torch.func.functional_call(attention, {"softmax_offset": sinks}, (q, k, v), arguments)

    return function


def padded(lengths):
    def function(*qkv):
        exists = torch.arange(len(qkv[0]))[:, None] < torch.tensor(lengths)
        return dense()(*qkv) * exists[..., None]  # under a causal mask no token sees the padding after it

    return function
