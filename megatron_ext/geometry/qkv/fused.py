"""Split, normalise and rotate q, k and v in one pass, and let a value edit share the backward pass.

    _Split  →  edit_around(attention, passes=link.passes_for(q, k, v))

An edit adds gradients to a token's own q, k and v. On its own it needs a pass over attention's gradients for
that. With the passes of a `Link`, it leaves them for `_Split`'s backward, which reads those gradients anyway.
"""

import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import torch_passes
from ..dispatch import passes_for
from ..projection import Diagonal, KernelNeeds, Passes, Projection, ValueGrads
from . import passes as torch_qkv
from .passes import FactoredGrads, Norm, OwnGrads, QKVPasses, Rotary


class Link:
    """Connects one call of `split_qkv` to the edit of the attention that follows it."""

    def __init__(
        self, passes: Passes, qkv: Sequence[Tensor], dots: Tensor | None, left: list[OwnGrads]
    ) -> None:
        self._passes, self._dots, self._left = passes, dots, left
        self._outputs = [(weakref.ref(x.untyped_storage()), x.shape) for x in qkv]

    def passes_for(self, *qkv: Tensor) -> Passes | None:
        """The passes for `edit_around`, or None unless `qkv` are still the split's own outputs.

        After a hook or an all-to-all has replaced them, the edit's gradients belong to other tensors.
        """
        for x, (storage, shape) in zip(qkv, self._outputs, strict=True):
            if x.untyped_storage() is not storage() or x.shape != shape or not x.is_contiguous():
                return None
        return cast(Passes, _LinkedPasses(self._passes, self._dots, self._left))  # it has no residual passes


@torch.compiler.disable
def split_qkv(
    mixed: Tensor, groups: int, rotary: Rotary, norm: Norm | None = None, for_exclude_self: bool = False
) -> tuple[Tensor, Tensor, Tensor, Link]:
    """Attention's inputs, from `mixed` as `passes.py` describes it, and the link for an edit."""
    _check(mixed, groups, rotary, norm)
    passes, left = passes_for(mixed), list[OwnGrads]()
    gains = (None, None) if norm is None else norm[:2]
    query, key, value, dots = _Split.apply(
        mixed, *gains, groups, rotary, norm, for_exclude_self, _qkv_passes(passes), left
    )
    return query, key, value, Link(passes, (query, key, value), dots, left)


def _check(mixed: Tensor, groups: int, rotary: Rotary, norm: Norm | None) -> None:
    """Refuse shapes that do not match, since the kernels would read past the end of a tensor."""
    (positions, rotated), (rows, dim) = rotary.angles.shape, mixed.shape[-2:]
    if rows % groups or rows < 3 * groups:
        raise ValueError(
            f"Cannot split the {rows} heads of the fused QKV tensor into {groups} groups. Each group needs a "
            "key, a value and the same number of queries."
        )
    if dim % 2 or rotated % 2 or rotated > dim:
        raise ValueError(
            f"RoPE cannot rotate {rotated} channels of a head of size {dim}. Both numbers must be even, and "
            "the channels must fit in the head."
        )
    if mixed.dim() != (4 if rotary.starts is None else 3) or (
        rotary.starts is None and positions < len(mixed)
    ):
        raise ValueError(
            f"{positions} rotary positions do not fit tokens of shape {tuple(mixed.shape[:-2])}."
        )
    if norm is not None and not norm.query_gain.shape == norm.key_gain.shape == (dim,):
        raise ValueError(f"The gains of the query and key norms must have {dim} elements each.")


def _qkv_passes(passes: Passes) -> QKVPasses:
    return torch_qkv if passes is torch_passes else _triton_qkv()


def _triton_qkv() -> Any:
    from ..triton import qkv_passes

    return qkv_passes


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mixed: Tensor,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        groups: int,
        rotary: Rotary,
        norm: Norm | None,
        with_dots: bool,
        passes: QKVPasses,
        left: list[OwnGrads],
    ) -> tuple[Tensor | None, ...]:
        result = passes.split(mixed, groups, rotary, norm, with_dots)
        ctx.save_for_backward(rotary.angles, rotary.starts, query_gain, key_gain, *result.before_norm)
        ctx.rotary, ctx.norm, ctx.passes, ctx.left = rotary[2:], norm and norm[2:], passes, left
        ctx.set_materialize_grads(False)  # or zeros would be written for the dot products
        ctx.shapes = [x.shape for x in result[:3]]
        if result.self_dots is not None:
            ctx.mark_non_differentiable(result.self_dots)  # the edit differentiates through q and k
        return result[:4]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        angles, starts, query_gain, key_gain, *before_norm = ctx.saved_tensors
        some = next(x for x in grads if x is not None)
        totals = [
            some.new_zeros(shape) if x is None else x for x, shape in zip(grads, ctx.shapes, strict=False)
        ]
        d_mixed, d_gains = ctx.passes.join(
            tuple(totals),
            ctx.left.pop() if ctx.left else None,
            Rotary(angles, starts, *ctx.rotary),
            ctx.norm and Norm(query_gain, key_gain, *ctx.norm),
            tuple(before_norm),
        )
        return d_mixed, *((None, None) if d_gains is None else d_gains.to(query_gain.dtype)), *[None] * 6


class _LinkedPasses:
    """The value passes of one edit. The graph keeps this object, so it lets go of each tensor after use."""

    def __init__(self, passes: Passes, dots: Tensor | None, left: list[OwnGrads]) -> None:
        self.passes, self.dots, self.left = passes, dots, left

    def value_forward(
        self, output: Tensor, value: Tensor, projection: Projection, diagonal: Diagonal | None, in_place: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        dots, self.dots = self.dots, None
        if diagonal is not None and dots is not None:  # as rows of one element, so that q and k are not read
            diagonal = diagonal._replace(query=dots, key=dots.new_ones(()).expand(*value.shape[:-1], 1))
        return self.passes.value_forward(output, value, projection, diagonal, in_place)

    def value_backward(
        self,
        grad: Tensor,
        kept: Tensor,
        value: Tensor,
        saved: tuple[Tensor, ...],
        projection: Projection,
        kept_is_edited: bool,
        needs: KernelNeeds,
    ) -> ValueGrads | FactoredGrads:
        passes = self.passes if self.passes is torch_passes else _triton_qkv()
        return passes.value_backward(grad, kept, value, saved, projection, kept_is_edited, needs)

    def add_own_grads(self, totals: object, *own: Any) -> None:
        if self.left:
            raise RuntimeError(
                "The same q, k and v tensors were edited twice. Their backward pass supports only one edit."
            )
        self.left.append(OwnGrads(*own))
