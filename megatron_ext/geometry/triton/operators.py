"""Wrap the kernels as functions of tensors, which write to outputs that the caller allocates.

`torch.compile` sees each as an opaque operator. Traced into, a launch would have its strides frozen at
their traced values, which the compiler is free to change. A `Loan` writes to an input, and so is never made
in compiled code.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..projection import substitute_limits
from . import kernels
from .tiles import SMALL, USUAL, launch

# By whether the scope is joint.
_FORWARD = {False: USUAL, True: USUAL._replace(whole_tokens=True)}
_BACKWARD = {False: SMALL, True: USUAL._replace(whole_tokens=True, registers=128)}


def _operator[**P](*outputs: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Return a decorator that registers a function as a custom operator of torch.

    `outputs` lists the parameters that are written to. torch 2.11 fails if one of them has a default.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        opaque = torch.library.custom_op(f"dirgeo::{function.__name__}", function, mutates_args=outputs)

        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            # Eager calls skip the dispatcher, which costs the host as much as the launch does.
            (opaque if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return register


@_operator("sums", "weights", "edited")
def edit_forward(
    update: Tensor,
    reference: Tensor,
    sums: Tensor,
    perp: float,
    shift: float,
    edited: Tensor | None,
    weights: Tensor | None,
    bias: Tensor | None = None,
    query: Tensor | None = None,
    key: Tensor | None = None,
    lse: Tensor | None = None,
    logit_scale: float = 0.0,
    add: bool = False,
    joint: bool = False,
    summed: bool = False,
) -> None:
    tensors = update, bias, reference, query, key, lse, sums, weights, edited
    numbers = map(float, (logit_scale, perp, shift, add))
    launch(kernels.forward, update, reference, _FORWARD[joint], *tensors, *numbers, joint, summed)


@_operator("grad_sums", "d_update", "d_reference", "kernel_output", "d_logit")
def edit_backward(
    grad: Tensor,
    kept: Tensor,
    reference: Tensor,
    sums: Tensor,
    perp: float,
    shift: float,
    d_update: Tensor | None,
    d_reference: Tensor | None,
    kernel_output: Tensor | None,
    d_logit: Tensor | None,
    grad_sums: Tensor | None,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    add: bool = False,
    kept_is_edited: bool = False,
    joint: bool = False,
    summed: bool = False,
    loan: Tensor | None = None,
) -> None:
    inputs = grad, kept, bias, reference, sums, weights, grad_sums
    tensors = *inputs, d_update, d_reference, kernel_output, d_logit, loan
    numbers = map(float, (perp, shift, add, *substitute_limits(kept.dtype)))
    constants = kept_is_edited, joint, summed
    launch(kernels.backward, grad, reference, _BACKWARD[joint], *tensors, *numbers, *constants)


@_operator("d_query", "d_key", "d_value")
def add_own_grads(
    own_d_value: Tensor,
    d_value: Tensor,
    d_query: Tensor | None,
    d_key: Tensor | None,
    d_logit: Tensor | None = None,
    query: Tensor | None = None,
    key: Tensor | None = None,
    logit_scale: float = 0.0,
    lent: Tensor | None = None,
    value: Tensor | None = None,
    loan: Tensor | None = None,
) -> None:
    heads = next(x for x in (query, lent, d_value) if x is not None)
    tensors = own_d_value, d_logit, query, key, d_query, d_key, d_value, loan, lent, value
    launch(kernels.add_own_grads, heads, d_value, USUAL, *tensors, float(logit_scale))
