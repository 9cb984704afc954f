"""How a compiled kernel sees a tensor: as a pointer, a shape and a dtype, with no autograd."""

from functools import wraps

import torch

from tests.support.on_te.cuda_graphs import launch

SIXTEEN_BITS = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *SIXTEEN_BITS)


def kernel(function):
    @wraps(function)
    def run(*args, **kwargs):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return launch(function, *args, **kwargs)

    return run


def require(condition, complaint):
    if not condition:
        raise RuntimeError(f"Stand-in for a compiled kernel: {complaint}")


def require_contiguous(*tensors):
    for x in tensors:
        if not x.is_contiguous():
            require(False, f"{tuple(x.shape)} with strides {x.stride()} would be read as contiguous")


def require_dtype(allowed, *tensors):
    """One of the allowed dtypes, and the same for all."""
    found = {x.dtype for x in tensors}
    require(len(found) == 1 and found <= set(allowed), f"needs one dtype of {allowed}, and got {found}")


def require_offsets(*tensors):
    """Cumulative sequence lengths."""
    require_dtype([torch.int32], *tensors)
    require_contiguous(*tensors)
    require(all(x.dim() == 1 and len(x) > 1 for x in tensors), "offsets must be a list of two or more")


def as_matrix(x):
    """The last dimension against all the others, in the fp32 that kernels compute in."""
    require_dtype(FLOATS, x)
    require_contiguous(x)
    return x.reshape(x.shape[:-1].numel(), x.size(-1)).float()


def uninitialised(shape, dtype, device=None):
    return torch.full(tuple(shape), torch.nan, dtype=dtype, device=device)


def write(target, values):
    """`.data` shares the memory and has a version counter of its own."""
    target.data.copy_(values.reshape(target.shape))
    return target


def fresh(values, dtype, shape=None):
    """A contiguous result that is no view, as the binary allocates it."""
    return write(torch.empty(values.shape if shape is None else tuple(shape), dtype=dtype), values)
