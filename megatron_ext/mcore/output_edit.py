"""Value edits in front of a core attention that is not ours."""

from typing import Any

from torch import Tensor

from ..geometry.attention import own
from ..geometry.functional import edit_value
from ..geometry.projection import Projection


def edit_output(output: Tensor, query: Tensor, value: Tensor, projection: Projection | None) -> Tensor:
    """`value-full` on core attention's `[..., heads * dim]` output.

    Head counts come from the tensors, which with more ranks than KV heads differ from the config's.
    """
    if projection is None:
        return output
    by_head = output.unflatten(-1, (query.size(-2), value.size(-1)))
    return edit_value(by_head, own(value, query), projection).flatten(-2)


class OutputEdit:
    """Edits what the class behind it returns, and so keeps all that the class can do."""

    projection: Projection | None = None

    def start_editing(self, projection: Projection, exclude_self: bool) -> None:
        self.projection = projection

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward(query, key, value, *args, **kwargs)  # type: ignore[misc]
        return edit_output(output, query, value, self.projection)


class TEValueEdit(OutputEdit):
    """Transformer Engine keeps its log-sum-exp to itself, so exclude-self goes in one level down."""

    def start_editing(self, projection: Projection, exclude_self: bool) -> None:
        if exclude_self:
            from .te_exclude_self import exclude_self_on

            exclude_self_on(self, projection)  # type: ignore[arg-type]  # mixed into a module
        else:
            self.projection = projection
