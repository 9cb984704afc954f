"""Put an edit into a whole model, under transformers or under vLLM."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...errors import DirgeoError
from ...families.common.edit_points import Branch, EditPoints
from ...geometry.edit import Edit
from .interface import IMPLEMENTATION, route_attention, set_until
from .layer_edit import Arguments, LayerEdit
from .layers import EDITED_PREFIX, POINTS_KEY, check_edit, decoder_at
from .vllm_edit import IN_TRANSFORMERS, install_in_vllm, is_built_by_vllm


def install_at(model: nn.Module, points: EditPoints, edit: Edit) -> ExitStack:
    """Edit `model` until the result is closed."""
    if edit.is_none:
        return ExitStack()
    decoder = decoder_at(model, points)
    check_edit(decoder.config, edit, points)
    if present := getattr(decoder, "dirgeo_edit", None):
        raise DirgeoError(
            f"The model already has the edit {present}, and edits do not stack. "
            "Start from the unedited model, and list all sites in one Edit."
        )
    with ExitStack() as undo:
        if not is_built_by_vllm(decoder.config):
            _install_in_transformers(model, decoder, points, edit, undo)
        elif points.recurrent:
            raise DirgeoError(
                f"vLLM cannot serve an edited {decoder.config.model_type.removeprefix(EDITED_PREFIX)} model: "
                f"its Transformers backend keeps no state for recurrent layers. {IN_TRANSFORMERS}"
            )
        elif points.is_found:
            raise DirgeoError(
                f"vLLM cannot serve an edited {decoder.config.model_type} model. vLLM replaces the layers' "
                "modules with its own, and for this family the edit has been checked only with the original "
                f"modules. {IN_TRANSFORMERS}"
            )
        else:
            install_in_vllm(decoder.config, decoder.get_submodule(points.layers), points, edit)
        set_until(undo, decoder, "dirgeo_edit", edit)
        set_until(undo, decoder, POINTS_KEY, points)
        return undo.pop_all()


def _install_in_transformers(
    model: nn.Module, decoder: Any, points: EditPoints, edit: Edit, undo: ExitStack
) -> None:
    layers, heads = decoder.get_submodule(points.layers), decoder.config.num_attention_heads
    if edit.value_site:
        route_attention(decoder.config, undo)
        attending = (layer for index, layer in enumerate(layers) if index not in points.recurrent)
        _allow_continuous_batching(
            model, [layer.get_submodule(points.attention) for layer in attending], undo
        )
    edits = []
    for index in edit.layer_indices(len(layers)):
        if index not in points.recurrent:
            edits.append(LayerEdit(edit, index, heads))
        elif sites := [site for site in edit.sites if points.acts_in(site, index)]:
            edits.append(LayerEdit(Edit(sites, edit.parallel_scale, edit.perp_scale), index, heads))
    without_attention = replace(
        points, attention_branch=Branch(points.attention_branch.start, points.delta_net)
    )
    for each in edits:
        each.attach(layers[each.index], without_attention if each.index in points.recurrent else points, undo)
    undo.enter_context(decoder.register_forward_pre_hook(partial(_begin_pass, edits)))
    undo.enter_context(decoder.register_forward_pre_hook(_keep_documents_apart, with_kwargs=True))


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


def _allow_continuous_batching(model: nn.Module, attentions: list[nn.Module], undo: ExitStack) -> None:
    """Let `generate_batch` run, which accepts only transformers' own attention implementations.

    While it runs, the model's config is therefore set to `sdpa`, and it builds masks for `sdpa`. The
    attention modules get a copy of the config that still selects dirgeo's attention.
    """
    for attention in attentions:
        undo.callback(setattr, attention, "config", attention.config)
    for part in model.modules():
        if hasattr(type(part), "init_continuous_batching"):
            set_until(undo, part, "init_continuous_batching", _Starter(part, attentions))
            set_until(undo, part, "_supports_flash_attn", False)  # or a 16-bit model would be switched to it


class _Starter:
    def __init__(self, model: Any, attentions: list[nn.Module]) -> None:
        self.model, self.attentions = model, attentions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = self.model.config
        routed: Any = copy.copy(config.get_text_config())
        routed._attn_implementation = IMPLEMENTATION
        for attention in self.attentions:
            attention.config = routed
        with ExitStack() as on_error:
            on_error.callback(setattr, config.get_text_config(), "_attn_implementation", IMPLEMENTATION)
            config.get_text_config()._attn_implementation = "sdpa"
            manager = type(self.model).init_continuous_batching(self.model, *args, **kwargs)
            on_error.pop_all()
        manager._original_attn_impl = IMPLEMENTATION  # which it puts back when it stops
        return manager
