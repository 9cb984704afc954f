"""cuDNN's fused attention in FP8: the 16-bit stand-in, with FP8 for its inputs, weights and their gradients.

Delayed scaling returns FP8 too, and current scaling 16 bits. Calls without FP8 pass straight through.
"""

from dataclasses import replace
from functools import wraps
from inspect import signature

import torch

from tests.support.on_te import gpu

from . import attention, backend_choice, fp8
from .enums import RELEASE, NVTE_Fused_Attn_Backend, word
from .layouts import allocate, require_layout
from .memory import kernel, require, require_contiguous, write

__all__ = ["fused_attn_bwd", "fused_attn_fwd", "get_fused_attn_backend"]


@wraps(backend_choice._from_object if RELEASE >= (2, 21) else backend_choice._from_list, assigned=())
def get_fused_attn_backend(*arguments):
    as_object = RELEASE >= (2, 21)
    if (arguments[0].qkv_dtype if as_object else arguments[1]) not in fp8.FORMATS:
        return backend_choice.get_fused_attn_backend(*arguments)
    problem = (backend_choice._from_object if as_object else backend_choice._from_list)(*arguments)
    objection = replace(problem, dtype=torch.bfloat16).objection()
    objection = objection or _objection(problem.layout, problem.qk_dim, problem.v_dim)
    backend = NVTE_Fused_Attn_Backend["NVTE_No_Backend" if objection else "NVTE_FP8"]
    return (backend, objection) if as_object else backend


@kernel
@wraps(attention.fused_attn_fwd)
def fused_attn_fwd(*arguments):
    named = signature(attention.fused_attn_fwd).bind(*arguments).arguments
    if not fp8.is_fp8(named["q"]):
        return attention.fused_attn_fwd(*arguments)
    require(not named["return_max_logit"], "FP8 attention does not return its largest logit")
    output, *saved = attention.fused_attn_fwd(**named | _inputs_in_16_bits(named))
    quantizer = named["o_quantizer"]
    return [fp8.quantize(output, quantizer) if fp8.is_delayed(quantizer) else output, *saved]


@kernel
@wraps(attention.fused_attn_bwd)
def fused_attn_bwd(*arguments):
    named = signature(attention.fused_attn_bwd).bind(*arguments).arguments
    if not fp8.is_fp8(named["q"]):
        return attention.fused_attn_bwd(*arguments)
    quantizer, dtype = named["gradients_quantizer"], named["dtype"]
    require(fp8.is_fp8(named["d_output"]), "the output's gradient must be FP8")
    require(fp8.is_fp8(named["output"]) or not fp8.is_delayed(quantizer), "the output must be FP8")
    for name in ("output", "d_output"):
        if fp8.is_fp8(x := named[name]):
            require_contiguous(x._data)
            named[name] = fp8.values_of(x).to(dtype)
    results = attention.fused_attn_bwd(**named | _inputs_in_16_bits(named))
    if fp8.is_delayed(quantizer):
        results[:3] = _in_fp8(results[:3], word(named["gradients_layout"]), quantizer)
    return results


def _objection(layout, qk_dim, v_dim):
    objections = {
        "FP8 needs Hopper": gpu.capability() < gpu.HOPPER,
        "FP8 head sizes must be multiples of 16": qk_dim % 16 or v_dim % 16,
        "the stand-in has no packed sequences in FP8": layout[0] == "t",
    }
    return next((reason for reason, applies in objections.items() if applies), "")


def _inputs_in_16_bits(named):
    layout, inputs = word(named["layout"]), [named[name] for name in "qkv"]
    require(all(map(fp8.is_fp8, inputs)), "q, k and v must all be FP8")
    require(fp8.is_delayed(named["s_quantizer"]), "the weights' scale must be known beforehand")
    data = [x._data for x in inputs]
    require_layout(layout, *data)
    objection = _objection(layout, data[0].size(-1), data[2].size(-1))
    require(not objection, f"cuDNN has no kernel, because {objection}")
    plain = allocate(layout, [x.shape for x in data], named["dtype"])
    return {name: write(y, fp8.values_of(x)) for name, x, y in zip("qkv", inputs, plain, strict=True)}


def _in_fp8(gradients, layout, quantizer):
    buffers = allocate(layout, [x.shape for x in gradients], torch.float8_e5m2)
    return [
        fp8.quantize(x, quantizer, fp8.wrap(quantizer, x.shape, x.dtype, data.view(torch.uint8)))
        for x, data in zip(gradients, buffers, strict=True)
    ]
