"""Apply `value-full` to the output of any core attention class."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..geometry.opaque_attention import edit_around
from ..geometry.projection import KernelNeeds, Projection


class OutputEdit:
    """Applies `value-full` to what the class behind it returns, and so keeps all that the class can do."""

    projection: Projection | None = None

    def start_editing(self, projection: Projection, exclude_self: bool) -> None:
        self.projection = projection

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        forward = super().forward  # type: ignore[misc]
        if self.projection is None:
            return forward(query, key, value, *args, **kwargs)
        return self.edit(lambda *qkv: forward(*qkv, *args, **kwargs), query, key, value, self.projection)

    def edit(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, projection: Projection
    ) -> Tensor:
        # An attention that we do not know may use its output for anything, so it gets that back in full.
        return edit_around(attend, query, key, value, projection, needs=KernelNeeds.OUTPUT)
