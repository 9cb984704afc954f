"""Locate the layers of a transformers model by its edit points, and check that it can take an edit."""

from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import DirgeoError
from ...families import EDIT_POINTS
from ...families.common.edit_points import DELTA_NET_LAYER, EditPoints
from ...geometry.edit import RESIDUAL_ATTN, RESIDUAL_MLP, Edit
from ...geometry.selection import ALL

EDITED_PREFIX = "dirgeo_"
"""An edited model's `model_type` is this prefix, followed by the stock model type."""
POINTS_KEY = "dirgeo_edit_points"
"""In the config of a saved model whose points were found, and on the decoder of any edited model."""


def stated_points(config: PreTrainedConfig, model_type: str = "") -> EditPoints | None:
    """Return the points that the config or the family's module states, if either does.

    `model_type` selects the family, if it differs from the config's model type.
    """
    if (stored := getattr(config, POINTS_KEY, None)) is not None:
        return EditPoints.from_dict(stored)
    points = EDIT_POINTS.get(model_type or config.model_type.removeprefix(EDITED_PREFIX))
    if points is None or not points.delta_net:
        return points
    kinds = enumerate(config.get_text_config().layer_types)
    return replace(points, recurrent=tuple(index for index, kind in kinds if kind == DELTA_NET_LAYER))


def cannot_edit(config: PreTrainedConfig, reason: str, where: str = "") -> DirgeoError:
    model_type = config.model_type.removeprefix(EDITED_PREFIX)
    return DirgeoError(f"dirgeo cannot edit this model of type {model_type!r}{where}: {reason}.")


def check_decoder(config: PreTrainedConfig) -> None:
    """Refuse a model that its config alone rules out."""
    if getattr(config, "add_cross_attention", False) or config.is_encoder_decoder:
        raise cannot_edit(config, "it has cross-attention. Use a decoder-only model")
    for name in ("num_hidden_layers", "num_attention_heads"):
        if not isinstance(getattr(config.get_text_config(), name, None), int):
            raise cannot_edit(config, f"its config has no {name}, so it is not a stack of attention layers")


def check_edit(config: PreTrainedConfig, edit: Edit, points: EditPoints | None = None) -> None:
    """Refuse an edit that a model cannot take. Without `points`, check only its config."""
    if edit.is_none:
        return
    check_decoder(config)
    layers = edit.layer_indices(config.get_text_config().num_hidden_layers)
    edit.head_indices(config.get_text_config().num_attention_heads)
    if edit.heads != ALL and not edit.value_site:
        raise DirgeoError(
            f"{edit.sites[0]} acts after the attention heads are combined, so it cannot edit single heads. "
            "Edit all heads, or use a value site such as value-full."
        )
    if points is None:
        return
    for site in edit.sites:
        is_residual = site in (RESIDUAL_ATTN, RESIDUAL_MLP)
        if obstacle := points.residual_obstacle if is_residual else points.value_obstacle:
            raise cannot_edit(config, obstacle, f" at {site}")
        if not any(points.acts_in(site, layer) for layer in layers):
            raise cannot_edit(config, f"layers {edit.layers} have no softmax attention", f" at {site}")


def parts_of(model: nn.Module) -> list[Any]:
    """List the transformers models in `model`, the outermost first."""
    if parts := [part for part in model.modules() if isinstance(part, PreTrainedModel)]:
        return parts
    raise DirgeoError(f"Expected a transformers model, not {type(model).__name__}.")


def decoder_at(model: nn.Module, points: EditPoints) -> PreTrainedModel:
    """Return the module that holds the text layers, under any head or wrapper."""
    parts = parts_of(model)
    text_type = parts[0].config.get_text_config().model_type
    for part in parts:
        if part.config.model_type == text_type and points.layers in dict(part.named_modules()):
            return part
    raise DirgeoError(
        f"{type(model).__name__} has no module {points.layers!r}. Load the model with its standard "
        "transformers class."
    )
