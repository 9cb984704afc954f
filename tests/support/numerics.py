"""Compare a fast function with a plain one, outputs and gradients alike."""

import torch

from megatron_ext.geometry import reference

SCALE = 0.3
# Of the largest element in a token's row, or of 1 if that is smaller.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 1.5e-2, torch.bfloat16: 8e-2}
# CUDA's memory-efficient attention multiplies fp32 in three passes of TF32. An emulation reached 9e-6.
CUDA_TOLERANCE = TOLERANCE | {torch.float32: 5e-5}


def random_qkv(length, heads=4, groups=2, dim=8, batch=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(length, batch, count, dim, dtype=torch.float64, generator=generator)
        for count in (heads, groups, groups)
    ]


def random_sinks(heads=4):
    """From one that takes little of a short row's weight to one that takes most of a long row's."""
    return torch.linspace(-1, 5, heads, dtype=torch.float64)


def with_grads(function, inputs):
    """The output, then the gradient of each input under a fixed incoming gradient that every dtype holds."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output.detach(), *torch.autograd.grad(output, inputs, incoming.to(output))


def assert_matches(fast, plain, inputs, dtype, device="cpu"):
    """`fast` in `dtype` agrees with `plain` in fp64 on the same rounded inputs."""
    rounded = [x.to(dtype) for x in inputs]
    results = with_grads(fast, [x.to(device) for x in rounded])
    expected = with_grads(plain, [x.double() for x in rounded])
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert got.shape == wanted.shape
        size = wanted.abs().reshape(len(wanted), -1).amax(1).clamp_min(1)
        error = ((got.cpu().double() - wanted).abs().reshape(len(wanted), -1).amax(1) / size).max()
        name = f"gradient {index - 1}" if index else "output"
        limit = (CUDA_TOLERANCE if got.is_cuda else TOLERANCE)[dtype]
        assert error <= limit, f"{name} is off by {error:.2e} in {dtype}"


def worst_relative_error(fast, plain, inputs, dtype, device="cpu"):
    """Over the output and the gradients, each as a whole: for inputs whose size is far from 1."""
    rounded = [x.to(dtype) for x in inputs]
    results = with_grads(fast, [x.to(device) for x in rounded])
    expected = with_grads(plain, [x.double() for x in rounded])
    errors = [(got.cpu() - x).norm() / x.norm() for got, x in zip(results, expected, strict=True)]
    return torch.stack(errors).max().item()


def dense(site, scales=(0, 1), scope="head", visible=None):
    return lambda q, k, v, *sinks: reference.attention(q, k, v, SCALE, site, *scales, scope, visible, *sinks)
