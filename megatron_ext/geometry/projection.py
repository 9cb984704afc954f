"""Define a projection's settings, and `Passes`: the functions that compute an edit and its gradient.

Tensors end in `[heads, dim]`, after one or two token dimensions. With `a` the token's attention to itself
(0 except under exclude-self) and `δ = s∥ − s⊥`, every value edit is one scalar `c` a head:

    α = (o − a·v)·v / max(v·v, MIN_SQUARED_NORM)      c = (1 − s⊥)·a + δ·α      edited = s⊥·o + c·v

The joint scope sums both dot products over all query heads, on every rank of its group.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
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
    inner_group: "torch.distributed.ProcessGroup | None" = None
    """Where a rank's heads are split once more, as by context parallelism's all-to-all."""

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

    @property
    def is_removal_per_head(self) -> bool:
        """Whether `value-full` makes dO perpendicular to `v`, so that `dO·o` equals `dO·edited`."""
        return self.parallel_scale == 0 and self.perp_scale == 1 and not self.joint

    @property
    def spans_ranks(self) -> bool:
        return self.joint and (self.group is not None or self.inner_group is not None)

    def split_over(self, group: "torch.distributed.ProcessGroup") -> "Projection":
        """The same projection, for heads that have been dealt out to the ranks of `group` as well."""
        return replace(self, inner_group=group)

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        """Complete, in place, a contiguous sum over this rank's heads."""
        for group in (self.group, self.inner_group):
            if group is not None:
                torch.distributed.all_reduce(partial, group=group)
        return partial


class Diagonal(NamedTuple):
    """What gives a token's attention to itself: `a = exp(scale·q·k − lse)`."""

    query: Tensor
    key: Tensor
    lse: Tensor
    """`[..., heads]`, in fp32 or better. +inf marks a token that does not see itself, such as padding."""
    scale: float


class KernelNeeds(Enum):
    """What attention's own backward needs in place of the output `O` that it returned."""

    NOTHING = auto()
    """It has its own copy, or does without."""
    OUTPUT = auto()
    ROW_SUMS = auto()
    """Any tensor that gives the same `rowsum(dO∘O)`. The caller must go on to `add_own_grads`."""


class Loan(NamedTuple):
    """The edited output, lent to attention's backward as its `O`.

    A row whose `v·v` is clamped would give another row sum. It is turned back into attention's output for
    the time of the loan, and edited again afterwards.
    """

    edited: Tensor
    value: Tensor
    coefficients: Tensor
    """`c` for those rows, and 0 for all others."""


class ValueGrads(NamedTuple):
    output: Tensor
    """The gradient of attention's output, contiguous."""
    value: Tensor
    """The part of `v`'s gradient that does not pass through attention."""
    kernel_output: Tensor
    """The `O` for attention's backward, if it needs one. Contiguous, or else the kept tensor itself."""
    self_logit: Tensor | None
    """The gradient of `scale·q·k` through `a`, `[..., heads]`; None without a diagonal."""
    loan: Loan | None = None


class Passes(Protocol):
    """The passes over memory. `saved` is whatever per-token scalars a forward leaves for its backward."""

    def value_forward(
        self,
        output: Tensor,
        value: Tensor,
        projection: Projection,
        diagonal: Diagonal | None,
        in_place: bool = False,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The edited output, contiguous, and `saved`. With `in_place` it overwrites a contiguous `output`."""

    def value_backward(
        self,
        grad: Tensor,
        kept: Tensor,
        value: Tensor,
        saved: tuple[Tensor, ...],
        projection: Projection,
        kept_is_edited: bool,
        needs: KernelNeeds = KernelNeeds.OUTPUT,
    ) -> ValueGrads:
        """Return the edit's gradients.

        `kept` is attention's output, or the edited output from which to rebuild it.
        """

    def add_own_grads(
        self,
        totals: tuple[Tensor, Tensor, Tensor],
        grads: ValueGrads,
        query: Tensor | None,
        key: Tensor | None,
        scale: float,
    ) -> None:
        """Add to attention's `(dq, dk, dv)`, in place, what the edit takes from a token's own q, k and v.

        It also ends the loan, if there is one. Only exclude-self reads `query` and `key`.
        """

    def residual_forward(
        self, update: Tensor, bias: Tensor | None, stream: Tensor, projection: Projection, add: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`edit(update + bias, stream)`, plus `stream` if `add`, in the stream's dtype; and `saved`."""

    def residual_backward(
        self,
        grad: Tensor,
        kept: Tensor,
        bias: Tensor | None,
        stream: Tensor,
        saved: tuple[Tensor, ...],
        projection: Projection,
        add: bool,
        kept_is_edited: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the update and the stream. `kept` is the update, or else the edited result."""


def substitute_limits(dtype: torch.dtype) -> tuple[float, float]:
    """How far an element of `O` may move to carry dL into the kernel, and the dtype's smallest number.

    A flash backward has no input for dL, the gradient of its log-sum-exp, and uses `O` only for
    `D = rowsum(dO∘O)`. The missing term is `D − dL`, so it is handed `O' = O − dL·u/(u·dO)`, with `u = dO`.

    Where a row of dO all but vanishes, that would overflow. Its elements are then raised to at least
    `|dL| / (largest move · width)`, and `u = sign(dO)` spreads the move evenly over the row. That changes dO,
    so the limit is as wide as the dtype allows. In fp16 it is half of the range: dL grows with the values,
    and a tighter limit would change real gradients once those are in the hundreds.
    """
    return (2.0**15, 2.0**-24) if dtype == torch.float16 else (2.0**60, torch.finfo(dtype).tiny)
