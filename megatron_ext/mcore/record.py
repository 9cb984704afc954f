"""Record the edit of a user's own script in Megatron's arguments, which every checkpoint saves.

An edit changes no key, so a checkpoint without this would be exported as a stock model, and would verify.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from typing import Any

from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from ..checkpoints.guard import guard_checkpoints
from ..checkpoints.record import ARGUMENT
from ..formats import LAYER_EDITS
from ..geometry.edit import NONE, Edit

_edited_layers: dict[Edit, set[int]] = defaultdict(set)


def record_edit(config: TransformerConfig, edit: Edit, layer: int) -> None:
    """Note that a layer was built with `edit`. A layer that was not noted counts as unedited."""
    if (args := _arguments()) is not None and not edit.is_none:
        _edited_layers[edit] |= {layer}.intersection(edit.layer_indices(config.num_layers))
        setattr(args, ARGUMENT, _stored_form(config))
        guard_checkpoints(args, edit)


def record_whole_edit(edit: Edit) -> None:
    """Note the edit of a model that has one for all its layers."""
    if (args := _arguments()) is not None:
        setattr(args, ARGUMENT, edit.to_dict())
        guard_checkpoints(args, edit)


def _arguments() -> Any:
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def _stored_form(config: TransformerConfig) -> dict[str, Any]:
    """Describe the layers by one edit where that is true, and otherwise list them."""
    first, *others = _edited_layers
    edited = sorted(set().union(*_edited_layers.values()))
    if not others and edited == sorted(_own_layers(config) & set(first.layer_indices(config.num_layers))):
        return first.to_dict()
    differ_only_in_layers = all(replace(edit, layers=first.layers) == first for edit in others)
    if differ_only_in_layers and config.pipeline_model_parallel_size == 1:  # other stages cannot be seen
        return (replace(first, layers=",".join(map(str, edited))) if edited else Edit(NONE)).to_dict()
    edits = [{"edit": edit.to_dict(), "layers": sorted(layers)} for edit, layers in _edited_layers.items()]
    return LAYER_EDITS.stamp({"edits": edits})


def _own_layers(config: TransformerConfig) -> set[int]:
    """Return the layers of this rank's pipeline stage."""
    chunks = config.virtual_pipeline_model_parallel_size
    return {
        get_transformer_layer_offset(config, chunk) + index
        for chunk in (range(chunks) if chunks else [None])
        for index in range(get_num_layers_to_build(config, chunk))
    }
