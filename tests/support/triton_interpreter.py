"""Make dirgeo pick its Triton kernels for CPU tensors, and run them in Triton's interpreter."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from megatron_ext.geometry import dispatch
from megatron_ext.geometry.triton import passes


def interpret_kernels():
    """This changes the whole process, after which Triton can compile nothing. So call it on a forked rank.

    Unlike TRITON_INTERPRET=1, it works after Triton's import. It is also several times faster, since it
    swaps Triton's language for the interpreter's once, and not at every call of a device function.
    """
    interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.run = lambda kernel, *args, **kwargs: interpreted(kernel.fn).run(*args, **kwargs)
    JITFunction.__call__ = lambda kernel, *args, **kwargs: interpreted(kernel.fn).rewrite()(*args, **kwargs)
    for function in (interpret_kernels, tl.sum.fn):  # their modules see `tl` and `tl.core`
        interpreter._patch_lang(function)
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its assertions are off anyway
    interpreter._convert_float = _rounding_like_a_gpu(interpreter._convert_float)
    dispatch._triton_passes, dispatch._on_recent_gpu = passes, lambda x: True


def interpret_megatrons_kernels():
    """The same for Megatron's fused QK-norm, which calls CUDA's library for three functions."""
    from megatron.core.fusions import fused_qkv_qknorm_rope as module

    interpret_kernels()
    module._cos, module._sin, module._rsqrt, module._num_sms = tl.cos, tl.sin, tl.rsqrt, lambda device: 1
    module.FWD_TOKENS = module.BWD_TOKENS = 32


def _rounding_like_a_gpu(convert):
    """The interpreter truncates to bf16, where a GPU rounds to nearest."""

    def rounded(data, source, target, mode):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(data, source, target, mode)
        return torch.tensor(np.array(data)).bfloat16().view(torch.uint16).numpy()

    return rounded
