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
        """The output, the log-sum-exp as `Diagonal.lse` wants it, and the state that `backward` needs.

        The state begins with the kernel's own log-sum-exp, `[batch, heads, tokens or more]`.
        """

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
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention's output, edited against each token's own value; left as it is without a `projection`.

    With more keys than queries, as under a KV cache, the queries are the last tokens. `sinks` has, for each
    head, the logit of a key without a value.
    """
    passes = passes or passes_for(query, key, value)
    return _EditedAttention.apply(query, key, value, sinks, kernel, projection, exclude_self, passes)


def forward_with_sinks(
    kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor, State]:
    """`kernel.forward`, with the sinks, if any, in the softmax.

    A sink only adds to a row's sum. The kernel's backward rebuilds the weights from the log-sum-exp that it
    is given, so it needs to know nothing else of them.
    """
    output, lse, state = kernel.forward(query, key, value)
    if sinks is None:
        return output, lse, state
    sinks = sinks.to(lse.dtype)
    share = torch.sigmoid(_by_token(state[0], query) - sinks)
    state = torch.logaddexp(state[0], sinks[:, None]), *state[1:]
    return output.mul_(share.unsqueeze(-1)), torch.logaddexp(lse, sinks), state


def _sink_grad(sinks: Tensor, grad: Tensor, output: Tensor, state: State) -> Tensor:
    """The sink's column of `dS = P∘(dP − D)`, where dP is 0. `output` carries the edit's share into D."""
    lse = _by_token(state[0], grad)
    row_sums = (grad.to(lse.dtype) * output).sum(-1)
    return -(torch.exp(sinks - lse) * row_sums).sum((0, 1)).to(sinks.dtype)


def _by_token(kernel_lse: Tensor, query: Tensor) -> Tensor:
    return kernel_lse[..., : query.size(0)].permute(2, 0, 1)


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
        sinks: Tensor | None,
        kernel: AttentionKernel,
        projection: Projection | None,
        exclude_self: bool,
        passes: Passes,
    ) -> Tensor:
        output, lse, state = forward_with_sinks(kernel, query, key, value, sinks)
        saved: tuple[Tensor, ...] = ()
        if projection is None:
            kept = result = output.contiguous()
        else:
            diagonal = Diagonal(query, own(key, query), lse, kernel.scale) if exclude_self else None
            result, saved = passes.value_forward(output, own(value, query), projection, diagonal)
            # The next linear layer holds on to the result anyway, so keeping that one costs no memory.
            kept = result if projection.invertible else output
        ctx.save_for_backward(query, key, value, sinks, kept, *state, *saved)
        ctx.kernel, ctx.projection, ctx.passes, ctx.state_size = kernel, projection, passes, len(state)
        return as_output(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, kept, *rest = ctx.saved_tensors
        state, saved = tuple(rest[: ctx.state_size]), tuple(rest[ctx.state_size :])
        kernel, projection, passes = ctx.kernel, ctx.projection, ctx.passes

        def through_attention(grad: Tensor, output: Tensor) -> tuple[Any, ...]:
            d_sinks = _sink_grad(sinks, grad, output, state) if ctx.needs_input_grad[3] else None
            return *kernel.backward(grad, query, key, value, output, state), d_sinks

        if projection is None:
            return *through_attention(grad, kept), None, None, None, None
        grads = passes.value_backward(
            grad, kept, own(value, query), saved, projection, projection.invertible, KernelNeeds.ROW_SUMS
        )
        d_query, d_key, d_value, d_sinks = through_attention(grads.output, grads.kernel_output)
        totals = d_query, own(d_key, query), own(d_value, query)
        passes.add_own_grads(totals, grads, query, own(key, query), kernel.scale)
        return d_query, d_key, d_value, d_sinks, None, None, None, None
