"""The settings of one projection, and the contract between autograd and the code that makes the passes.

Tensors end in `[heads, dim]`, after one or two token dimensions. With `a` the token's attention to itself
(0 except under exclude-self) and `δ = s∥ − s⊥`, every value edit is one scalar `c` a head:

    α = (o − a·v)·v / max(v·v, MIN_SQUARED_NORM)      c = (1 − s⊥)·a + δ·α      edited = s⊥·o + c·v

The joint scope sums both dot products over all query heads, on every rank of its group.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .edit import Edit

MIN_SQUARED_NORM = 1e-12


@dataclass(frozen=True)
class Projection:
    parallel_scale: float = 0.0
    perp_scale: float = 1.0
    joint: bool = False
    group: "torch.distributed.ProcessGroup | None" = None
    """The ranks that hold the other heads. Only the joint scope communicates."""

    @classmethod
    def of(cls, edit: Edit, group: "torch.distributed.ProcessGroup | None" = None) -> "Projection":
        return cls(edit.parallel_scale, edit.perp_scale, edit.scope == "joint", group)

    @property
    def shift(self) -> float:
        """δ: how much more the parallel part is scaled than the rest."""
        return self.parallel_scale - self.perp_scale

    @property
    def invertible(self) -> bool:
        """Whether `o` can be rebuilt from the edited output while at most doubling its rounding error."""
        return 2 * abs(self.perp_scale) >= max(1.0, abs(self.parallel_scale))

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        """Complete, in place, a contiguous sum over this rank's heads."""
        if self.group is not None:
            torch.distributed.all_reduce(partial, group=self.group)
        return partial


class Diagonal(NamedTuple):
    """What gives a token's attention to itself: `a = exp(scale·q·k − lse)`."""

    query: Tensor
    key: Tensor
    lse: Tensor
    """`[..., heads]`, in fp32 or better. +inf marks a token that does not see itself, such as padding."""
    scale: float


class ValueGrads(NamedTuple):
    output: Tensor
    """The gradient of attention's output, contiguous."""
    value: Tensor
    """The part of `v`'s gradient that does not pass through attention."""
    kernel_output: Tensor
    """What the attention backward must be given as its `O`. Contiguous, or else the kept tensor itself."""
    self_logit: Tensor | None
    """The gradient of `scale·q·k` through `a`, `[..., heads]`; None without a diagonal."""


class Passes(Protocol):
    """The passes over memory. `saved` is whatever per-token scalars a forward leaves for its backward."""

    def value_forward(
        self, output: Tensor, value: Tensor, projection: Projection, diagonal: Diagonal | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The edited output, contiguous, and `saved`."""

    def value_backward(
        self,
        grad: Tensor,
        kept: Tensor,
        value: Tensor,
        saved: tuple[Tensor, ...],
        projection: Projection,
        kept_is_edited: bool,
    ) -> ValueGrads:
        """`kept` is attention's output, or the edited output from which to rebuild it."""

    def add_own_grads(
        self,
        totals: tuple[Tensor, Tensor, Tensor],
        grads: ValueGrads,
        query: Tensor,
        key: Tensor,
        scale: float,
    ) -> None:
        """Add to attention's `(dq, dk, dv)`, in place, what the edit takes from a token's own q, k and v."""

    def residual_forward(
        self, update: Tensor, bias: Tensor | None, stream: Tensor, projection: Projection, add: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`edit(update + bias, stream)`, plus `stream` if `add`, in the stream's dtype; and `saved`."""

    def residual_backward(
        self,
        grad: Tensor,
        update: Tensor,
        bias: Tensor | None,
        stream: Tensor,
        saved: tuple[Tensor, ...],
        projection: Projection,
        add: bool,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `update` and of `stream`."""


def stand_in_floor(dtype: torch.dtype) -> tuple[float, float]:
    """How small a row of dO may be, relative to |dL| and absolutely, and still carry dL into the kernel.

    A flash backward has no input for dL, the gradient of its log-sum-exp, and uses `O` only for
    `D = rowsum(dO∘O)`. The missing term is `D − dL`, so it is handed `O − dL·dO/|dO|²`. A row of dO that
    vanishes carries nothing; its first element is then raised to this floor, which is below the dtype's
    rounding error and keeps the substitute finite.
    """
    if dtype == torch.float16:
        return 2.0**-10, 2.0**-24
    relative = {torch.bfloat16: 2.0**-20, torch.float32: 2.0**-30, torch.float64: 2.0**-50}[dtype]
    return relative, torch.finfo(dtype).tiny
