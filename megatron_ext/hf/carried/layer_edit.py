"""Put an edit into one layer by hooks, which leave its classes and its tensor names as they are.

Hooks are methods of small objects, never closures, so that a copied or pickled model has its own hooks.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import DirgeoError
from ...families.common.edit_points import Branch, EditPoints
from ...geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, Edit
from ...geometry.functional import edit_residual
from ...geometry.projection import Projection
from ...geometry.selection import ALL
from .interface import pass_to_attention

Arguments = tuple[Any, ...]


def stream_in(args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Return the hidden states that a module is called with, or None."""
    return args[0] if args else kwargs.get("hidden_states")


def stream_out(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


class _PerThread(threading.local):
    value: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class Handover:
    """Passes a value from one hook to another.

    Servers and DataParallel run one model in several threads, so each thread has its own value.

    torch.compile loses writes to a thread's storage, but follows plain attributes. After a graph break, one
    hook can be compiled while the other is not, so each side can also read what the other left.
    """

    def __init__(self) -> None:
        self._own = _PerThread()
        self._from_eager: Any = None
        self._from_compiled: Any = None

    def put(self, value: Any) -> None:
        if torch.compiler.is_compiling():
            self._from_compiled = value
        else:
            self._own.value = self._from_eager = value

    def take(self) -> Any:
        """Return the value and forget it, or return None if there is none."""
        value, self._from_compiled = self._from_compiled, None
        if not torch.compiler.is_compiling():
            value, self._own.value = self._own.value if value is None else value, None
        elif value is None:
            value = self._from_eager
        else:
            return value
        self._from_eager = None
        return value


class BranchTap:
    """Calls `visit(update, stream)` before a branch's dropout. Its result, if any, is the new update."""

    def __init__(self, visit: Callable[[Tensor, Tensor], Tensor | None]) -> None:
        self.visit = visit
        self.stream = Handover()

    def attach(self, layer: nn.Module, branch: Branch, undo: ExitStack, first: bool = False) -> None:
        start, end = layer.get_submodule(branch.start), layer.get_submodule(branch.end)
        undo.enter_context(start.register_forward_pre_hook(self._keep_stream, with_kwargs=True))
        if isinstance(end, nn.Dropout):
            undo.enter_context(end.register_forward_pre_hook(self._before_dropout, prepend=first))
        else:
            undo.enter_context(end.register_forward_hook(self._after_end, prepend=first))

    def _keep_stream(self, start: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> None:
        self.stream.put(stream_in(args, kwargs))

    def _before_dropout(self, dropout: nn.Module, args: Arguments) -> Tensor:
        return self._visited(args[0])

    def _after_end(self, end: nn.Module, args: Arguments, output: Tensor | Arguments) -> Tensor | Arguments:
        return (self._visited(output[0]), *output[1:]) if isinstance(output, tuple) else self._visited(output)

    def _visited(self, update: Tensor) -> Tensor:
        stream = self.stream.take()
        result = None if stream is None else self.visit(update, stream)
        return update if result is None else result


class LayerEdit:
    """One layer's edit. It checks after every pass that each site was reached, whatever changed since."""

    remedy = (
        "Do not change attn_implementation or replace a layer's attention, MLP or norms once a model is "
        "edited."
    )

    def __init__(self, edit: Edit, index: int, heads: int) -> None:
        self.edit, self.index, self.heads = edit, index, heads
        self.projection, self.value_site = Projection.of(edit), edit.value_site
        self.reached = {site: Handover() for site in edit.sites}

    def attach(self, layer: nn.Module, points: EditPoints, undo: ExitStack) -> None:
        if self.value_site:
            attention = layer.get_submodule(points.attention)
            undo.enter_context(attention.register_forward_pre_hook(self._offer_edit, with_kwargs=True))
        self.attach_residual_sites(layer, points, undo)
        self.attach_check(layer, undo)

    def attach_residual_sites(self, layer: nn.Module, points: EditPoints, undo: ExitStack) -> None:
        if RESIDUAL_ATTN in self.edit.sites:
            BranchTap(self._edit_attention_update).attach(layer, points.attention_branch, undo)
        if RESIDUAL_MLP in self.edit.sites:
            BranchTap(self._edit_mlp_update).attach(layer, points.mlp_branch, undo)

    def attach_check(self, layer: nn.Module, undo: ExitStack) -> None:
        undo.enter_context(layer.register_forward_hook(self._verify))

    def reach(self, site: Any) -> None:
        self.reached[site].put(True)

    def _offer_edit(
        self, attention: nn.Module, args: Arguments, kwargs: dict[str, Any]
    ) -> tuple[Arguments, dict[str, Any]]:
        return args, pass_to_attention(kwargs, dirgeo_take_edit=self._take_edit)

    def _take_edit(self, heads: int) -> tuple[Edit, Projection]:
        if heads != self.heads and (self.projection.joint or self.edit.heads != ALL):
            raise DirgeoError(
                f"This edit needs all {self.heads} heads on one device, because it has the scope `joint` or "
                f"selects only some heads. This device has {heads}. Load the model without tensor "
                "parallelism."
            )
        self.reach(self.value_site)
        return self.edit, self.projection

    def _edit_attention_update(self, update: Tensor, stream: Tensor) -> Tensor:
        self.reach(RESIDUAL_ATTN)
        return edit_residual(update, stream, self.projection, add=False)

    def _edit_mlp_update(self, update: Tensor, stream: Tensor) -> Tensor:
        self.reach(RESIDUAL_MLP)
        return edit_residual(update, stream, self.projection, add=False)

    def forget(self) -> None:
        """Drop the marks of a pass that an error ended, or that gradient checkpointing cut short."""
        for reached in self.reached.values():
            reached.take()

    def _verify(self, layer: nn.Module, args: Arguments, output: object) -> None:
        for site, reached in self.reached.items():
            if not reached.take():
                raise DirgeoError(f"Layer {self.index} ran without its {site} edit. {self.remedy}")
