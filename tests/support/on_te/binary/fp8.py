"""FP8 with one scale for each tensor: the "tensorwise" and "delayed" recipes.

An FP8 tensor is an object of TE's Python. It holds bytes by rows, or their transpose, or both.
"""

import torch
import torch.distributed as dist

from tests.support.on_te import gpu

from .enums import TORCH_DTYPES, DType
from .memory import FLOATS, as_matrix, fresh, kernel, require, require_contiguous, require_dtype, write

__all__ = [
    "bgrad_quantize",
    "create_empty_quantized_tensor",
    "dequantize",
    "fp8_transpose",
    "fused_amax_and_scale_update_after_reduction",
    "fused_multi_row_padding",
    "fused_multi_row_unpadding",
    "quantize",
    "split_quantize",
]

FORMATS = {DType.kFloat8E4M3: torch.float8_e4m3fn, DType.kFloat8E5M2: torch.float8_e5m2}
NAN = 0xFF  # in both formats


@kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    by_rows, by_columns = _usages(quantizer)
    data = _uninitialised(shape) if by_rows else None
    return wrap(quantizer, shape, dtype, data, _uninitialised(_transposed(shape)) if by_columns else None)


@kernel
def quantize(tensor, quantizer, output=None, noop=None):
    require_dtype(FLOATS, tensor)
    by_rows, by_columns = _usages(quantizer)
    if not by_rows:
        raise NotImplementedError("The binary cannot quantise by columns alone")
    if output is None:
        output = create_empty_quantized_tensor(quantizer, tensor.shape, tensor.dtype, tensor.device, False)
    if output._data is None:
        output._data = _uninitialised(tensor.shape)
    require(output._data.shape == tensor.shape, f"{tensor.shape} into FP8 of {output._data.shape}")
    if by_columns and output._transpose is None:
        output._transpose = _uninitialised(_transposed(tensor.shape))
    if not by_columns:
        output._transpose = None
    output._transpose_invalid, output._fp8_dtype = not by_columns, quantizer.dtype
    if tensor.numel() and (noop is None or noop != 1):
        scale = _scale(tensor, quantizer)
        write(output._data, _cast(tensor, scale, quantizer).view(torch.uint8))
        write(output._scale_inv, 1 / scale)
        if by_columns:
            fp8_transpose(output._data, quantizer.dtype, out=output._transpose)
    return output


@kernel
def dequantize(input, otype):
    require(input._data is not None, "there are no rows to dequantise")
    require_contiguous(input._data)
    return fresh(values_of(input), TORCH_DTYPES[otype])


@kernel
def bgrad_quantize(input, quantizer):
    input = input.contiguous()
    bias_gradient = fresh(as_matrix(input).sum(0), input.dtype)
    return [bias_gradient, input if quantizer is None else quantize(input, quantizer)]


@kernel
def split_quantize(tensor, split_sections, quantizer_list, disable_bulk_allocation=False):
    return [quantize(*pair) for pair in zip(tensor.split(split_sections), quantizer_list, strict=True)]


@kernel
def fp8_transpose(input, dtype, *, out):
    require_contiguous(input)
    return write(_uninitialised(_transposed(input.shape)) if out is None else out, input.movedim(-1, 0))


@kernel
def fused_amax_and_scale_update_after_reduction(amaxes, histories, scales, algorithm, dtype, margin):
    """Row 0 of a history collects the largest magnitudes of a step. It then moves to the end."""
    largest = torch.finfo(FORMATS[dtype]).max / 2**margin
    for latest, history, scale in zip(amaxes.split([len(x) for x in scales]), histories, scales, strict=True):
        history.data[0] = latest
        amax = {"max": history.amax(0), "most_recent": latest}[algorithm]
        write(scale, torch.where(amax.isfinite() & (amax > 0), largest / amax, scale).nan_to_num())
        write(history, history.roll(-1, 0)).data[0] = 0


@kernel
def fused_multi_row_padding(x, out, rows, padded_rows):
    require_contiguous(x, out)
    for source, target in zip(x.split(rows), out.data.split(padded_rows), strict=True):
        target[: len(source)], target[len(source) :] = source, 0


@kernel
def fused_multi_row_unpadding(x, out, padded_rows, rows):
    require_contiguous(x, out)
    for source, target in zip(x.split(padded_rows), out.data.split(rows), strict=True):
        target.copy_(source[: len(target)])


def is_fp8(x):
    return hasattr(x, "_fp8_dtype")


def is_delayed(quantizer):
    kind = type(quantizer).__name__
    if kind not in ("Float8Quantizer", "Float8CurrentScalingQuantizer"):
        raise NotImplementedError(f"The stand-in for Transformer Engine's binary has no {kind}")
    return kind == "Float8Quantizer"


def wrap(quantizer, shape, dtype, data, transpose=None):
    """TE's object around the bytes."""
    from transformer_engine.pytorch import Float8Tensor, Float8TensorStorage

    parts = {"data": data, "data_transpose": transpose, "fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    parts["fp8_scale_inv"] = torch.full((1,), torch.nan)
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=dtype, **parts)
    return Float8Tensor(shape=tuple(shape), dtype=dtype, device=gpu.CPU, **parts)


def values_of(x, from_transpose=False):
    """In fp32."""
    data = x._transpose.movedim(0, -1) if from_transpose else x._data
    return data.view(FORMATS[x._fp8_dtype]).float() * x._scale_inv


def rounded(x, quantizer):
    """What is left of a tensor that a kernel quantises for itself."""
    scale = _scale(x, quantizer)
    return _cast(x, scale, quantizer).float() / scale


def operands(a, transpose_a, b, transpose_b):
    """The two factors of a product, as plain tensors. Before Blackwell, cuBLAS takes FP8 only as "TN"."""
    if not (is_fp8(a) or is_fp8(b)):
        return a, b
    require(is_fp8(a) and is_fp8(b), "only one factor is FP8")
    require(DType.kFloat8E4M3 in (a._fp8_dtype, b._fp8_dtype), "both factors are E5M2")
    factors = []
    for x, as_cublas_wants in ((a, transpose_a), (b, not transpose_b)):
        from_transpose = not (as_cublas_wants or _multiplies_any_layout())
        data = x._transpose if from_transpose else x._data
        missing = data is None or (from_transpose and x._transpose_invalid)
        require(not missing, f"a factor lacks its {'transpose' if from_transpose else 'rows'}")
        require_contiguous(data)
        row = data.shape[1:].numel() if from_transpose else data.size(-1)
        require(row % 16 == 0, f"FP8 rows of {row} are not a multiple of 16 bytes")
        factors.append(values_of(x, from_transpose).contiguous())
    return factors


def _scale(x, quantizer):
    amax = x.abs().amax().float().view(1) if x.numel() else torch.zeros(1)
    if is_delayed(quantizer):
        write(quantizer.amax, torch.fmax(quantizer.amax, amax))
        return quantizer.scale.view(1)
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    amax = amax.clamp_min(quantizer.amax_epsilon)
    scale = (torch.finfo(FORMATS[quantizer.dtype]).max / amax).nan_to_num()
    scale = scale.log2().floor().exp2() if quantizer.force_pow_2_scales else scale
    return torch.where(amax.isfinite() & (amax > 0), scale, 1)


def _cast(x, scale, quantizer):
    """A GPU saturates, where torch would give NaN or infinity."""
    largest = torch.finfo(FORMATS[quantizer.dtype]).max
    return (x.float() * scale).clamp(-largest, largest).to(FORMATS[quantizer.dtype])


def _multiplies_any_layout():
    return (10, 0) <= gpu.capability() < gpu.RTX_BLACKWELL


def _usages(quantizer):
    """Whether rows are made, and whether their transpose is."""
    is_delayed(quantizer)
    require(gpu.capability() >= (8, 9), "this GPU has no FP8")
    return (
        (True, False) if _multiplies_any_layout() else (quantizer.rowwise_usage, quantizer.columnwise_usage)
    )


def _transposed(shape):
    return shape[-1], *shape[:-1]


def _uninitialised(shape):
    return torch.full(tuple(shape), NAN, dtype=torch.uint8)
