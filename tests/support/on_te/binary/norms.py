"""LayerNorm and RMSNorm. Forward passes trust their input to be contiguous; backward passes copy it."""

import torch

from . import fp8
from .enums import TORCH_DTYPES
from .memory import FLOATS, as_matrix, fresh, kernel, require, require_contiguous, require_dtype, write

__all__ = ["layernorm_bwd", "layernorm_fwd", "rmsnorm_bwd", "rmsnorm_bwd_add", "rmsnorm_fwd"]


@kernel
def layernorm_fwd(input, weight, bias, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma):
    require_dtype(FLOATS, weight, bias)
    mean = as_matrix(input).mean(1)
    scaled, inverse_deviation = _normalise(input, mean[:, None], weight, eps, zero_centered_gamma)
    return [_store(scaled + bias, input, ln_out, quantizer, otype), mean, inverse_deviation]


@kernel
def rmsnorm_fwd(input, weight, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma):
    scaled, inverse_deviation = _normalise(input, 0, weight, eps, zero_centered_gamma)
    return [_store(scaled, input, ln_out, quantizer, otype), None, inverse_deviation]


@kernel
def layernorm_bwd(gradient, x, mean, inverse_deviation, weight, sm_margin, zero_centered):
    require_dtype([torch.float32], mean)
    d_x, d_weight = _differentiate(gradient, x, mean.reshape(-1, 1), inverse_deviation, weight, zero_centered)
    d_x -= d_x.mean(1, keepdim=True)
    d_bias = as_matrix(gradient.contiguous()).sum(0)
    return [fresh(d_x, x.dtype, x.shape), *(fresh(d, weight.dtype, weight.shape) for d in (d_weight, d_bias))]


@kernel
def rmsnorm_bwd(gradient, x, inverse_deviation, weight, sm_margin, zero_centered):
    d_x, d_weight = _differentiate(gradient, x, 0, inverse_deviation, weight, zero_centered)
    return [fresh(d_x, x.dtype, x.shape), fresh(d_weight, weight.dtype, weight.shape)]


@kernel
def rmsnorm_bwd_add(gradient, x, addend, inverse_deviation, weight, sm_margin, zero_centered):
    require_dtype(FLOATS, gradient, addend)
    d_x, d_weight = _differentiate(gradient, x, 0, inverse_deviation, weight, zero_centered)
    d_x += as_matrix(addend.contiguous())
    return [fresh(d_x, x.dtype, x.shape), fresh(d_weight, weight.dtype, weight.shape)]


def _gain(x, weight, zero_centered):
    require_dtype(FLOATS, x, weight)
    require(weight.numel() == x.size(-1), f"{weight.numel()} weights for rows of {x.size(-1)}")
    return weight.float().view(-1) + zero_centered


def _normalise(x, mean, weight, eps, zero_centered):
    require_contiguous(weight)
    centred = as_matrix(x) - mean
    inverse_deviation = (centred.square().mean(1) + eps).rsqrt()
    return centred * inverse_deviation[:, None] * _gain(x, weight, zero_centered), inverse_deviation


def _store(values, x, out, quantizer, out_dtype):
    if quantizer is not None:
        # Current scaling takes two kernels, with 16 bits between them.
        dtype = TORCH_DTYPES[out_dtype]
        out = (
            fp8.create_empty_quantized_tensor(quantizer, x.shape, dtype, x.device, False)
            if out is None
            else out
        )
        values = values if fp8.is_delayed(quantizer) else values.to(dtype)
        return fp8.quantize(values.view(x.shape), quantizer, out)
    if out is None:
        return fresh(values, TORCH_DTYPES[out_dtype], x.shape)
    require_contiguous(out)
    return write(out, values)


def _differentiate(gradient, x, mean, inverse_deviation, weight, zero_centered):
    """The gradients of the centred input and of the weight."""
    require_dtype([torch.float32], inverse_deviation)
    require(gradient.shape == x.shape, f"a gradient of {gradient.shape} for an input of {x.shape}")
    gradient, inverse_deviation = as_matrix(gradient.contiguous()), inverse_deviation.reshape(-1, 1)
    normalised = (as_matrix(x.contiguous()) - mean) * inverse_deviation
    d_normalised = gradient * _gain(x, weight.contiguous(), zero_centered)
    along = (d_normalised * normalised).mean(1, keepdim=True)
    return (d_normalised - along * normalised) * inverse_deviation, (gradient * normalised).sum(0)
