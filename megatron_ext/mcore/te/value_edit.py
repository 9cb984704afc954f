"""Apply a value edit to Transformer Engine's attention."""

from typing import Any

from torch import Tensor

from ...geometry.opaque_attention import edit_around
from ...geometry.projection import KernelNeeds, Projection
from ...geometry.qkv.fused import Link
from .exclude_self import exclude_self_on


class TEValueEdit:
    """A mixin that applies a value edit to Transformer Engine's attention.

    That attention does not return its log-sum-exp, so exclude-self is installed in a child module.
    """

    projection: Projection | None = None
    excludes_self = False

    def start_editing(self, projection: Projection, exclude_self: bool) -> None:
        self.excludes_self = exclude_self
        if exclude_self:
            exclude_self_on(self, projection)  # type: ignore[arg-type]  # mixed into a module
        else:
            self.projection = projection

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, link: Link | None = None, **kwargs: Any
    ) -> Tensor:
        """Compute the edited attention. `link` is passed if q, k and v come from the fused QKV path."""
        forward = super().forward  # type: ignore[misc]
        if self.projection is None:
            return forward(query, key, value, *args, **kwargs)
        if not _are_interleaved(query, value):
            value = value.contiguous()  # TE would make this copy for itself; made here, it serves us both
        return edit_around(
            lambda *qkv: forward(*qkv, *args, **kwargs),
            query,
            key,
            value,
            self.projection,
            # FP8 attention rounds dO so coarsely that it is no longer perpendicular to v.
            needs=KernelNeeds.OUTPUT if _attention_is_in_fp8() else KernelNeeds.ROW_SUMS,
            passes=link.passes_for(query, key, value) if link else None,
        )


def _attention_is_in_fp8() -> bool:
    """Return whether TE's recipe runs attention in FP8.

    Megatron's config does not know about an `autocast` that a script opens itself.
    """
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    return FP8GlobalStateManager.is_fp8_enabled() and FP8GlobalStateManager.get_fp8_recipe().fp8_dpa


def _are_interleaved(query: Tensor, value: Tensor) -> bool:
    """Whether q, k and v still alternate in the fused buffer, where TE reads them without a copy."""
    alike = query.shape == value.shape and query.stride() == value.stride()
    return alike and int(value.storage_offset() - query.storage_offset()) == 2 * value.size(-1)
