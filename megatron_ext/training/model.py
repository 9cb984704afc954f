"""Put the edit into the run's model config, from where it reaches both the layers and the checkpoint."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, _get_block_submodules
from megatron.training.models.gpt import GPTModelConfig, default_layer_spec

from ..checkpoints.record import METADATA_KEY
from ..geometry.edit import Edit
from ..mcore import add_edit
from ..mcore.attention import with_core_attention


def put_edit(model: GPTModelConfig, edit: Edit) -> None:
    model.extra_checkpoint_metadata = {
        **(model.extra_checkpoint_metadata or {}),
        METADATA_KEY: edit.to_dict(),
    }
    model.transformer_layer_spec = partial(edited_block_spec, base=model.transformer_layer_spec)


def edited_block_spec(
    model: GPTModelConfig, vp_stage: int | None = None, *, base: Any = None
) -> TransformerBlockSubmodules:
    """The spec that Megatron would build, or the user's `--spec`, with the edit that will be saved.

    Always a block spec: from a layer spec, multi-token prediction accepts no subclass of the layer.
    """
    spec = base or default_layer_spec
    if callable(spec) and not isinstance(spec, ModuleSpec):
        takes_stage = "vp_stage" in inspect.signature(spec).parameters
        spec = spec(model, vp_stage=vp_stage) if takes_stage else spec(model)
    block = _get_block_submodules(model.transformer, spec, vp_stage)
    if model.transformer.attention_backend == AttnBackend.local:
        # Megatron's builder does this for a layer spec only.
        block = replace(block, layer_specs=[_with_local_attention(layer) for layer in block.layer_specs])
    return add_edit(block, Edit.from_dict(model.extra_checkpoint_metadata[METADATA_KEY]))


def _with_local_attention(layer: ModuleSpec) -> ModuleSpec:
    attention = with_core_attention(layer.submodules.self_attention, DotProductAttention)
    return replace(layer, submodules=replace(layer.submodules, self_attention=attention))
