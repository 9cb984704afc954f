"""Matrix products. cuBLAS stores by columns, so in torch's terms each is `op(B) @ op(A)`."""

from . import fp8
from .enums import TORCH_DTYPES
from .memory import FLOATS, as_matrix, fresh, kernel, require, require_contiguous, require_dtype, write

__all__ = ["generic_gemm", "get_cublasLt_version", "get_num_cublas_streams", "te_general_grouped_gemm"]


def get_cublasLt_version():
    return 130100


def get_num_cublas_streams():
    return 4


@kernel
def generic_gemm(
    A, transA, B, transB, D, quantizer, output_dtype, bias, bias_type, gelu, gelu_in, grad,
    workspace, workspace_size, accumulate, use_split_accumulator,
    comm_overlap=None, comm_type=None, extra_output=None, bulk_overlap=False, alpha=1.0, beta=None,
):  # fmt: skip
    if quantizer is not None or comm_overlap is not None or gelu:
        raise NotImplementedError("The stand-in has no FP8 output, no overlap and no fused GELU")
    require(not (fp8.is_fp8(A) and bias is not None and grad), "FP8 gives no gradient of the bias")
    require(accumulate or not beta, "beta needs an output to accumulate into")
    product = alpha * _product(A, transA, B, transB)
    dtype = A.dtype if output_dtype is None else TORCH_DTYPES[output_dtype]
    if D is not None:
        require(D.shape == product.shape, f"the output is {D.shape}, for a product of {product.shape}")
        require(output_dtype is None or D.dtype == dtype, f"the output is {D.dtype}, and not {dtype}")
        require_contiguous(D)
        dtype = D.dtype
    bias_gradient = None
    if bias is not None and grad:
        bias_gradient = fresh(as_matrix(B).sum(0), dtype)
    elif bias is not None:
        require_dtype([dtype], bias)
        product += bias
    if accumulate:
        require(D is not None, "there is no output to accumulate into")
        product += (1 if beta is None else beta) * D
    return [fresh(product, dtype) if D is None else write(D, product), bias_gradient, None, extra_output]


@kernel
def te_general_grouped_gemm(
    each_a, transpose_a, each_b, transpose_b, outs, out_dtype, splits, biases, bias_type, single_output,
    gelu_inputs, is_gradient, workspaces, workspace_size, accumulate, use_split_accumulator, sm_count,
):  # fmt: skip
    """One product for each expert. The gradients of the biases are written over `biases`."""
    require_contiguous(*outs)
    products = [_product(a, transpose_a, b, transpose_b) for a, b in zip(each_a, each_b, strict=True)]
    if single_output:
        require_dtype([TORCH_DTYPES[out_dtype]], outs[0])
        sizes = [product.numel() for product in products]
        outs = outs[0].view(-1)[: sum(sizes)].split(sizes)
    for product, b, out, bias in zip(products, each_b, outs, biases, strict=True):
        if bias.numel() and is_gradient:
            write(bias, as_matrix(b).sum(0))
        elif bias.numel():
            product += bias
        write(out, product + out.view(product.shape) if accumulate else product)
    return biases


def _product(a, transpose_a, b, transpose_b):
    a, b = fp8.operands(a, transpose_a, b, transpose_b)
    require_dtype(FLOATS, a, b)
    left, right = as_matrix(b), as_matrix(a)
    left, right = left.T if transpose_b else left, right.T if transpose_a else right
    require(left.size(1) == right.size(0), f"cannot multiply {left.shape} by {right.shape}")
    return left @ right if transpose_b else (left @ right).view(*b.shape[:-1], right.size(1))
