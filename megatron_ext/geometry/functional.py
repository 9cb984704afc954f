"""Apply the differentiable edits that need nothing from inside attention."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .dispatch import passes_for
from .projection import KernelNeeds, Passes, Projection


def edit_value(output: Tensor, value: Tensor, projection: Projection, passes: Passes | None = None) -> Tensor:
    """`edit(o, v)`, for `output` `[..., heads, dim]` and each token's own `value` `[..., groups, dim]`."""
    return _EditValue.apply(output, value, projection, passes or passes_for(output, value))


def edit_residual(
    update: Tensor,
    stream: Tensor,
    projection: Projection,
    bias: Tensor | None = None,
    add: bool = True,
    passes: Passes | None = None,
    result_is_kept: bool = False,
) -> Tensor:
    """`stream + edit(update + bias, stream)` along the last dimension; without `add`, the edit alone.

    `result_is_kept` promises that the result stays unchanged until the backward pass, as the next norm's
    input does. The update is then rebuilt from it where that is possible, and need not be saved.
    """
    keep_result = result_is_kept and projection.invertible and update.dtype == stream.dtype
    passes = passes or passes_for(update, stream)
    if not torch.is_grad_enabled():  # in decoding, autograd's bookkeeping would cost as much as the edit
        return passes.residual_forward(update, bias, stream, projection, add)[0]
    return _EditResidual.apply(update, bias, stream, projection, add, keep_result, passes)


def as_output(x: Tensor) -> Tensor:
    """`x`, fit to be returned by an autograd Function's forward.

    torch.compile in torch 2.11 makes every intermediate an output too. If one is the very tensor returned,
    as after an in-place operation or an idle cast, it takes the gradient and backward gets zeros.
    """
    return x.detach() if torch.compiler.is_compiling() else x


class _EditValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, value: Tensor, projection: Projection, passes: Passes) -> Tensor:
        edited, saved = passes.value_forward(output, value, projection, None)
        ctx.save_for_backward(output, value, *saved)
        ctx.projection, ctx.passes = projection, passes
        return as_output(edited)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, value, *saved = ctx.saved_tensors
        grads = ctx.passes.value_backward(
            grad, output, value, tuple(saved), ctx.projection, False, KernelNeeds.NOTHING
        )
        return grads.output, grads.value, None, None


class _EditResidual(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        update: Tensor,
        bias: Tensor | None,
        stream: Tensor,
        projection: Projection,
        add: bool,
        keep_result: bool,
        passes: Passes,
    ) -> Tensor:
        result, saved = passes.residual_forward(update, bias, stream, projection, add)
        ctx.save_for_backward(*((result, None) if keep_result else (update, bias)), stream, *saved)
        ctx.settings, ctx.passes = (projection, add, keep_result), passes
        ctx.bias_shape = None if bias is None else bias.shape
        return as_output(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, bias, stream, *saved = ctx.saved_tensors
        d_update, d_stream = ctx.passes.residual_backward(
            grad, kept, bias, stream, tuple(saved), *ctx.settings
        )
        d_bias = d_update.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[1] else None
        return d_update, d_bias, d_stream, None, None, None, None
