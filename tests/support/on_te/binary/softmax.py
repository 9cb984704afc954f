"""The softmax kernels of TE's unfused attention."""

import torch

from .enums import RELEASE
from .memory import SIXTEEN_BITS, fresh, kernel, require, require_contiguous, require_dtype, write

__all__ = [
    "scaled_aligned_causal_masked_softmax_backward",
    "scaled_aligned_causal_masked_softmax_forward",
    "scaled_masked_softmax_backward",
    "scaled_masked_softmax_forward",
    "scaled_softmax_backward",
    "scaled_softmax_forward",
    "scaled_upper_triang_masked_softmax_backward",
    "scaled_upper_triang_masked_softmax_forward",
]

LONGEST = 16384


@kernel
def scaled_softmax_forward(logits, scale):
    _require_shape(logits, fewest_queries=2)
    return fresh(_scaled(logits, scale).softmax(-1), logits.dtype)


@kernel
def scaled_masked_softmax_forward(logits, hidden, scale):
    _require_shape(logits, fewest_queries=2)
    require_dtype([torch.bool, torch.uint8], hidden)
    fits = hidden.shape[1:] == (1, *logits.shape[2:]) and len(hidden) in (1, len(logits))
    require(fits, f"a mask of {hidden.shape} for logits of {logits.shape}")
    weights = _scaled(logits.contiguous(), scale).masked_fill(hidden.bool(), -10000).softmax(-1)
    return fresh(weights * ~hidden.bool().all(-1, keepdim=True), logits.dtype)


@kernel
def scaled_aligned_causal_masked_softmax_forward(logits, scale):
    _require_shape(logits, fewest_queries=1)
    return _causal(logits, scale)


@kernel
def scaled_upper_triang_masked_softmax_forward(logits, scale):
    require(logits.dim() == 3 and logits.size(1) == logits.size(2) <= LONGEST, "needs square 3D logits")
    return _causal(logits, scale)


def _backward(gradient, weights, scale, overwrite_output_grads=False):
    require_dtype(SIXTEEN_BITS, gradient, weights)
    gradient, weights = gradient.contiguous(), weights.float()
    d_logits = float(scale) * weights * (gradient - (gradient * weights).sum(-1, keepdim=True))
    return write(gradient, d_logits) if overwrite_output_grads else fresh(d_logits, gradient.dtype)


def _backward_before_2_22(gradient, weights, scale):
    return _backward(gradient, weights, scale, overwrite_output_grads=RELEASE < (2, 16))


scaled_softmax_backward = kernel(_backward if RELEASE >= (2, 22) else _backward_before_2_22)
scaled_masked_softmax_backward = scaled_softmax_backward
scaled_aligned_causal_masked_softmax_backward = scaled_softmax_backward
scaled_upper_triang_masked_softmax_backward = scaled_softmax_backward


def _require_shape(logits, fewest_queries):
    require(logits.dim() == 4 and logits.size(2) >= fewest_queries, f"cannot take logits of {logits.shape}")
    require(logits.size(3) % 8 == 0 and logits.size(3) <= LONGEST, f"cannot take {logits.size(3)} keys")


def _scaled(logits, scale):
    require_dtype(SIXTEEN_BITS, logits)
    require_contiguous(logits)
    return logits.float() * float(scale)


def _causal(logits, scale):
    queries, keys = logits.shape[-2:]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return fresh(_scaled(logits, scale).where(visible, -torch.inf).softmax(-1), logits.dtype)
