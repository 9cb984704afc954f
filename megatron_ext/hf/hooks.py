"""Put an edit into a model's layers by hooks, which leave its classes and its tensor names as they are.

Hooks are methods of small objects, never closures, so that a copied or pickled model has its own.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import DirgeoError
from ..families.common.edit_points import Branch, EditPoints
from ..geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, Edit
from ..geometry.functional import edit_residual
from ..geometry.projection import Projection
from ..geometry.selection import ALL
from .interface import pass_to_attention, route_attention
from .layers import check_edit, find_decoder

Arguments = tuple[Any, ...]


def install(model: nn.Module, edit: Edit) -> ExitStack:
    """Edit `model` until the result is closed."""
    if edit.is_none:
        return ExitStack()
    decoder, points = find_decoder(model)
    check_edit(decoder.config, edit)
    if present := getattr(decoder, "dirgeo_edit", None):
        raise DirgeoError(
            f"The model already has the edit {present}, and edits do not stack. "
            "Start from the unedited model, and name all sites in one Edit."
        )
    with ExitStack() as undo:
        if edit.value_site:
            route_attention(decoder.config, undo)
        layers = getattr(decoder, points.layers)
        for index in edit.layer_indices(len(layers)):
            _LayerEdit(edit, index, decoder.config.num_attention_heads).attach(layers[index], points, undo)
        set_until(undo, decoder, "dirgeo_edit", edit)
        return undo.pop_all()


def set_until(undo: ExitStack, module: nn.Module, name: str, value: object) -> None:
    if name in vars(module):
        undo.callback(setattr, module, name, vars(module)[name])
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)


class PerThread(threading.local):
    """What one hook leaves for the next. Servers and DataParallel run one model in several threads.

    torch.compile loses writes to it, so the hooks that use one are kept out of compiled graphs.
    """

    value: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class BranchTap:
    """Calls `visit(update, stream)` before a branch's dropout. Its result, if any, is the new update."""

    def __init__(self, visit: Callable[[Tensor, Tensor], Tensor | None]) -> None:
        self.visit = visit
        self.stream = PerThread()

    def attach(self, layer: nn.Module, branch: Branch, undo: ExitStack, first: bool = False) -> None:
        start, end = layer.get_submodule(branch.start), layer.get_submodule(branch.end)
        undo.enter_context(start.register_forward_pre_hook(self._keep_stream, with_kwargs=True))
        if isinstance(end, nn.Dropout):
            undo.enter_context(end.register_forward_pre_hook(self._before_dropout, prepend=first))
        else:
            undo.enter_context(end.register_forward_hook(self._after_end, prepend=first))

    @torch.compiler.disable
    def _keep_stream(self, start: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> None:
        self.stream.value = args[0] if args else kwargs["hidden_states"]

    def _before_dropout(self, dropout: nn.Module, args: Arguments) -> Tensor:
        return self._visited(args[0])

    def _after_end(self, end: nn.Module, args: Arguments, output: Tensor | Arguments) -> Tensor | Arguments:
        return (self._visited(output[0]), *output[1:]) if isinstance(output, tuple) else self._visited(output)

    @torch.compiler.disable
    def _visited(self, update: Tensor) -> Tensor:
        stream, self.stream.value = self.stream.value, None
        result = None if stream is None else self.visit(update, stream)
        return update if result is None else result


class _LayerEdit:
    """One layer's edit. It checks after every pass that each site was reached, whatever changed since."""

    def __init__(self, edit: Edit, index: int, heads: int) -> None:
        self.edit, self.index, self.heads = edit, index, heads
        self.projection = Projection.of(edit)
        self.reached = PerThread()

    def attach(self, layer: nn.Module, points: EditPoints, undo: ExitStack) -> None:
        if self.edit.value_site:
            attention = layer.get_submodule(points.attention)
            undo.enter_context(attention.register_forward_pre_hook(self._offer_edit, with_kwargs=True))
        if RESIDUAL_ATTN in self.edit.sites:
            BranchTap(self._edit_attention_update).attach(layer, points.attention_branch, undo)
        if RESIDUAL_MLP in self.edit.sites:
            BranchTap(self._edit_mlp_update).attach(layer, points.mlp_branch, undo)
        undo.enter_context(layer.register_forward_pre_hook(self._begin))
        undo.enter_context(layer.register_forward_hook(self._verify))

    def _offer_edit(
        self, attention: nn.Module, args: Arguments, kwargs: dict[str, Any]
    ) -> tuple[Arguments, dict[str, Any]]:
        return args, pass_to_attention(kwargs, dirgeo_take_edit=self._take_edit)

    def _take_edit(self, heads: int) -> Edit:
        if heads != self.heads and (self.projection.joint or self.edit.heads != ALL):
            raise DirgeoError(
                f"The joint scope and chosen heads need all {self.heads} heads on one device, and this one "
                f"has {heads}. Load the model without tensor parallelism."
            )
        self._reach(self.edit.value_site)
        return self.edit

    def _edit_attention_update(self, update: Tensor, stream: Tensor) -> Tensor:
        self._reach(RESIDUAL_ATTN)
        return edit_residual(update, stream, self.projection, add=False)

    def _edit_mlp_update(self, update: Tensor, stream: Tensor) -> Tensor:
        self._reach(RESIDUAL_MLP)
        return edit_residual(update, stream, self.projection, add=False)

    @torch.compiler.disable
    def _begin(self, layer: nn.Module, args: Arguments) -> None:
        self.reached.value = ()

    def _reach(self, site: str | None) -> None:
        self.reached.value = (*(self.reached.value or ()), site)

    @torch.compiler.disable
    def _verify(self, layer: nn.Module, args: Arguments, output: object) -> None:
        if missed := [site for site in self.edit.sites if site not in self.reached.value]:
            raise DirgeoError(
                f"Layer {self.index} ran without its {missed[0]} edit. Do not change attn_implementation "
                "or replace a layer's attention, MLP or norms once a model is edited."
            )
