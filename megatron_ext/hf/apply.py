"""Edit a model that is already in memory."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from ..errors import DirgeoError
from ..geometry.edit import Edit
from .carried.hooks import install_at
from .carried.interface import route_attention, set_until
from .carried.layer_edit import LayerEdit
from .layers import find_decoder, points_of


def apply_edit(model: nn.Module, edit: Edit) -> "AppliedEdit":
    """Edit a stock transformers decoder, without changing its weights.

    The edit starts with this call. Use the result in a `with` block, which restores the model on exit, or
    call its `remove()`. If the family is unknown, dirgeo finds the places to edit from the model's
    structure, and checks them on a few tokens.

    Args:
        model: a loaded causal language model that has no edit.
        edit: what to apply.

    Raises:
        DirgeoError: if the model already has an edit, or this edit cannot be applied exactly.
    """
    return AppliedEdit(model, edit)


def install(model: nn.Module, edit: Edit) -> ExitStack:
    """Edit `model` until the result is closed. Unlike `apply_edit`, this does not block `save_pretrained`."""
    return ExitStack() if edit.is_none else install_at(model, points_of(model), edit)


def install_by_layer(model: nn.Module, edits: Mapping[int, Edit]) -> ExitStack:
    """Give each layer its own edit at a value site, until the result is closed. It is for analysis."""
    decoder, points = find_decoder(model)
    layers = decoder.get_submodule(points.layers)
    with ExitStack() as undo:
        route_attention(decoder.config, undo)
        for index, edit in edits.items():
            LayerEdit(edit, index, decoder.config.num_attention_heads).attach(layers[index], points, undo)
        return undo.pop_all()


class AppliedEdit:
    def __init__(self, model: nn.Module, edit: Edit) -> None:
        self._model, self._edit = model, edit
        self._undo: ExitStack | None = None
        self.__enter__()

    def __enter__(self) -> nn.Module:
        if self._undo is None and not self._edit.is_none:
            self._undo = install(self._model, self._edit)
            # Code that was compiled earlier does not notice new hooks, and would keep running unedited.
            torch.compiler.reset()
            self._undo.callback(torch.compiler.reset)
            for part in self._model.modules():
                if isinstance(part, PreTrainedModel):
                    set_until(self._undo, part, "save_pretrained", _refuse_to_save)
        return self._model

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise DirgeoError(
        "save_pretrained would save this model without its edit. Save the model after the apply_edit block "
        "ends, then call megatron_ext.hf.attach_edit(folder, edit)."
    )
