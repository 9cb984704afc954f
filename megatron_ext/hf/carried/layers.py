"""Find the layers of a transformers model, and check that the model can take an edit."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import DirgeoError
from ...families import EDIT_POINTS
from ...families.common.edit_points import EditPoints
from ...geometry.edit import Edit
from ...geometry.selection import ALL

EDITED_PREFIX = "dirgeo_"
"""An edited model's `model_type` is this, then the stock one."""


def edit_points_of(config: PreTrainedConfig) -> EditPoints:
    if (model_type := config.model_type.removeprefix(EDITED_PREFIX)) not in EDIT_POINTS:
        raise DirgeoError(
            f"dirgeo cannot edit a model of type {model_type!r}. It supports {', '.join(EDIT_POINTS)}."
        )
    if getattr(config, "add_cross_attention", False):
        raise DirgeoError("dirgeo cannot edit a model with cross-attention. Use a decoder-only model.")
    return EDIT_POINTS[model_type]


def check_edit(config: PreTrainedConfig, edit: Edit) -> None:
    """Refuse an edit that a model with this config cannot take, before any weights are read."""
    if edit.is_none:
        return
    edit_points_of(config)
    edit.layer_indices(config.get_text_config().num_hidden_layers)
    edit.head_indices(config.get_text_config().num_attention_heads)
    if edit.heads != ALL and not edit.value_site:
        raise DirgeoError(
            f"{edit.sites[0]} acts after the heads are mixed. Choose heads at a value site only."
        )


def find_decoder(model: nn.Module) -> tuple[PreTrainedModel, EditPoints]:
    """The module that holds the text layers, under any head or wrapper."""
    parts: list[PreTrainedModel] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        raise DirgeoError(f"Expected a transformers model, not {type(model).__name__}.")
    points, text_config = edit_points_of(parts[0].config), parts[0].config.get_text_config()
    for part in parts:
        if points.layers in dict(part.named_children()) and part.config.model_type == text_config.model_type:
            return part, points
    raise DirgeoError(
        f"{type(model).__name__} is not built like {points.prefix}. Load it with the stock class."
    )
