"""A stand-in for Apex's `fused_weight_gradient_mlp_cuda`.

Megatron's output layer needs it for gradient accumulation fusion, which is on in NVIDIA's container.
"""

import torch

from tests.support.on_te.binary.memory import SIXTEEN_BITS, as_matrix, kernel, require, write


@kernel
def wgrad_gemm_accum_fp32(inputs, output_gradient, main_gradient):
    require(main_gradient.dtype == torch.float32, "the main gradient must be fp32")
    _accumulate(inputs, output_gradient, main_gradient)


@kernel
def wgrad_gemm_accum_fp16(inputs, output_gradient, main_gradient):
    require(main_gradient.dtype == inputs.dtype in SIXTEEN_BITS, "the main gradient must have 16 bits")
    _accumulate(inputs, output_gradient, main_gradient)


def _accumulate(inputs, output_gradient, main_gradient):
    require(inputs.dtype == output_gradient.dtype, "the input and the gradient differ in dtype")
    write(main_gradient, as_matrix(main_gradient) + as_matrix(output_gradient).T @ as_matrix(inputs))
