"""What a run on Transformer Engine (TE) is compared with, and how closely it must agree."""

from typing import NamedTuple

BOTH_RESIDUALS = "residual-attn residual-mlp"
OTHER_SCALES = "--dirgeo-parallel-scale 0.3 --dirgeo-perp-scale 0.8"
# Each has both residual sites too, so that two launches cover every site.
EDITS = {
    "value-full": f"--dirgeo-site value-full {BOTH_RESIDUALS}",
    "exclude-self": f"--dirgeo-site value-exclude-self {BOTH_RESIDUALS}",
    "value-full, joint": f"--dirgeo-site value-full {BOTH_RESIDUALS} --dirgeo-scope joint {OTHER_SCALES}",
    "exclude-self, joint": f"--dirgeo-site value-exclude-self {BOTH_RESIDUALS} --dirgeo-scope joint",
}
# With fewer tokens in a step, the rounding of bf16 alone would come near the limit on the loss.
STEPS = "--train-iters 4 --micro-batch-size 8 --global-batch-size 32 --dirgeo-log-interval 2"
# In 16 bits, rounding sends some tokens to other experts. The cases in fp32 route for real.
EVERY_EXPERT = "--moe-router-topk 4"


class Distance(NamedTuple):
    """The worst over all steps: absolute for the loss, and relative for the others."""

    loss: float
    gradient_norm: float
    telemetry: float

    def within(self, limits):
        return all(found <= limit for found, limit in zip(self, limits, strict=True))


LIMITS = {
    "fp32": Distance(1e-5, 1e-5, 1e-4),
    "bf16": Distance(3e-3, 2e-2, 3e-2),
    "fp16": Distance(3e-3, 2e-2, 3e-2),
}
PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --loss-scale 1024"}


def distance(result, reference):
    """Telemetry is compared where `result` logs it: context parallelism leaves two measures out."""
    logged = [
        abs(value / reference.geometry[tag][step] - 1)
        for tag, curve in result.geometry.items()
        for step, value in curve.items()
        if reference.geometry
    ]
    return Distance(
        _worst(abs(a - b) for a, b in zip(result.losses, reference.losses, strict=True)),
        _worst(abs(a / b - 1) for a, b in zip(result.grad_norms, reference.grad_norms, strict=True)),
        _worst(logged or [0]),
    )


def _worst(differences):
    """Python's `max` can pass over a NaN."""
    import numpy

    return float(numpy.max(list(differences)))


def kernel_of_attention(context):
    """For `inspect`: which of its three kernels TE's attention used last."""
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    return [name for name in ("flash", "fused", "unfused") if _attention_backends[f"use_{name}_attention"]]


def edit_plainly(detach_value=False):
    """For `before`: give a model with `--dirgeo-site none` the edit "value-full" of `EDITS`.

    It is the dense reference's formula under plain autograd, so it shares no code with the product's edit.
    It does share TE's attention and its random numbers, which the local backend cannot.
    """
    from megatron.core.extensions.transformer_engine import TEDotProductAttention
    from megatron.core.fusions import fused_bias_dropout

    from megatron_ext.geometry import reference

    attend, add = TEDotProductAttention.forward, fused_bias_dropout._bias_dropout_add_func

    def remove(update, along):
        return reference.edit(update.float(), along.float(), 0, 1).to(update.dtype)

    def attend_and_edit(module, query, key, value, *args, **kwargs):
        output = attend(module, query, key, value, *args, **kwargs)
        value = (value.detach() if detach_value else value).repeat_interleave(
            query.size(-2) // key.size(-2), -2
        )
        return remove(output.view(value.shape), value).view(output.shape)

    def edit_and_add(update_and_bias, residual, *args):
        update, bias = update_and_bias
        return add((remove(update if bias is None else update + bias, residual), None), residual, *args)

    TEDotProductAttention.forward = attend_and_edit
    fused_bias_dropout._bias_dropout_add_func = edit_and_add
