"""Run fused attention with a value edit and its exact gradient, on any flash-style kernel."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .dispatch import passes_for
from .functional import as_output
from .projection import Diagonal, KernelNeeds, Passes, Projection

State = tuple[Tensor, ...]
Grads = tuple[Tensor, Tensor, Tensor]


class AttentionKernel(Protocol):
    """A fused attention whose backward uses `output` only for `rowsum(dO∘O)`, as every flash backward does.

    Tensors are `[sequence, batch, heads, dim]`, or `[tokens, heads, dim]` when packed. Keys and values may
    have fewer heads than queries.
    """

    @property
    def scale(self) -> float: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, State]:
        """The output, the log-sum-exp as `Diagonal.lse` wants it, and the state that `backward` needs."""

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, state: State
    ) -> Grads:
        """The gradients of query, key and value, which the caller may write to."""


def edited_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel: AttentionKernel,
    projection: Projection | None,
    exclude_self: bool = False,
    passes: Passes | None = None,
) -> Tensor:
    """Attention's output, edited against each token's own value; left as it is without a `projection`.

    With more keys than queries, as under a KV cache, the queries are the last tokens.
    """
    return _EditedAttention.apply(
        query, key, value, kernel, projection, exclude_self, passes or passes_for(query, key, value)
    )


def own(x: Tensor, query: Tensor) -> Tensor:
    """The rows of a key or value tensor that belong to the query's tokens."""
    return x[x.size(0) - query.size(0) :]


class _EditedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel: AttentionKernel,
        projection: Projection | None,
        exclude_self: bool,
        passes: Passes,
    ) -> Tensor:
        output, lse, state = kernel.forward(query, key, value)
        saved: tuple[Tensor, ...] = ()
        if projection is None:
            kept = result = output.contiguous()
        else:
            diagonal = Diagonal(query, own(key, query), lse, kernel.scale) if exclude_self else None
            result, saved = passes.value_forward(output, own(value, query), projection, diagonal)
            # The next linear layer holds on to the result anyway, so keeping that one costs no memory.
            kept = result if projection.invertible else output
        ctx.save_for_backward(query, key, value, kept, *state, *saved)
        ctx.kernel, ctx.projection, ctx.passes, ctx.state_size = kernel, projection, passes, len(state)
        return as_output(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, kept, *rest = ctx.saved_tensors
        state, saved = tuple(rest[: ctx.state_size]), tuple(rest[ctx.state_size :])
        kernel, projection, passes = ctx.kernel, ctx.projection, ctx.passes
        if projection is None:
            return *kernel.backward(grad, query, key, value, kept, state), None, None, None, None
        grads = passes.value_backward(
            grad, kept, own(value, query), saved, projection, projection.invertible, KernelNeeds.ROW_SUMS
        )
        d_query, d_key, d_value = kernel.backward(grads.output, query, key, value, grads.kernel_output, state)
        totals = d_query, own(d_key, query), own(d_value, query)
        passes.add_own_grads(totals, grads, query, own(key, query), kernel.scale)
        return d_query, d_key, d_value, None, None, None, None
