"""Put an edit into a whole model, under transformers or under vLLM."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from ...errors import DirgeoError
from ...geometry.edit import Edit
from .continuous_batching import allow_continuous_batching
from .interface import route_attention, set_until
from .layer_edit import Arguments, LayerEdit
from .layers import check_edit, find_decoder
from .vllm_edit import install_in_vllm, is_built_by_vllm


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
        layers, heads = getattr(decoder, points.layers), decoder.config.num_attention_heads
        if is_built_by_vllm(decoder.config):
            install_in_vllm(decoder.config, layers, points, edit)
        else:
            if edit.value_site:
                route_attention(decoder.config, undo)
                allow_continuous_batching(model, undo)
            edits = [LayerEdit(edit, index, heads) for index in edit.layer_indices(len(layers))]
            for each in edits:
                each.attach(layers[each.index], points, undo)
            undo.enter_context(decoder.register_forward_pre_hook(partial(_begin_pass, edits)))
            undo.enter_context(decoder.register_forward_pre_hook(_keep_documents_apart, with_kwargs=True))
        set_until(undo, decoder, "dirgeo_edit", edit)
        return undo.pop_all()


def _begin_pass(edits: list[LayerEdit], decoder: nn.Module, args: Arguments) -> None:
    for edit in edits:
        edit.forget()


def _keep_documents_apart(
    decoder: nn.Module, args: Arguments, kwargs: dict[str, Any]
) -> tuple[Arguments, dict[str, Any]] | None:
    """Make no cache for a packed batch, since transformers then ignores the documents' bounds.

    Flash attention would read them from `cu_seq_lens_q`, but a value edit cannot run inside it.
    """
    has_cache = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None
    if kwargs.get("cu_seq_lens_q") is None or has_cache:
        return None
    return args, {**kwargs, "use_cache": False}
