"""Put the edit into the run's model config, from where it reaches both the layers and the checkpoint."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, _get_block_submodules
from megatron.training.models.gpt import GPTModelConfig, _te_or_local_layer_spec, default_layer_spec

from ..checkpoints.record import METADATA_KEY
from ..geometry.edit import Edit
from ..mcore import add_edit
from ..mcore.attention import with_core_attention
from ..mcore.latent_query import with_rankless_query
from ..mcore.qkv.paths import FUSED

NO_QUERY_NORM = "dirgeo_no_query_norm"
QKV_PATH = "dirgeo_qkv_path"


def put_metadata(model: GPTModelConfig, key: str, value: object) -> None:
    """Add a value that every checkpoint saves, and that the functions below can read."""
    model.extra_checkpoint_metadata = {**(model.extra_checkpoint_metadata or {}), key: value}


def put_edit(model: GPTModelConfig, edit: Edit) -> None:
    put_metadata(model, METADATA_KEY, edit.to_dict())
    base = model.transformer_layer_spec
    model.transformer_layer_spec = partial(edited_block_spec, base=base)
    if model.transformer.mtp_num_layers and model.mtp_layer_spec is None:
        model.mtp_layer_spec = partial(prediction_layer_spec, base=base)


def edited_block_spec(
    model: GPTModelConfig, vp_stage: int | None = None, *, base: Any = None
) -> TransformerBlockSubmodules:
    """Add the edit that will be saved to Megatron's default spec, or to the user's `--spec`."""
    block = _get_block_submodules(model.transformer, _unedited(model, base, vp_stage), vp_stage)
    return _edited(model, block)


def prediction_layer_spec(model: GPTModelConfig, *, base: Any = None) -> TransformerBlockSubmodules:
    """Return Megatron's layer for multi-token prediction, with our attention and no edit.

    It is wrapped in a block, because Megatron accepts no subclass of the layer outside one.
    """
    config = model.transformer
    count = config.virtual_pipeline_model_parallel_size
    stages = range(count) if count else [None]
    stage = max(stages, key=lambda stage: get_mtp_num_layers_to_build(config, vp_stage=stage))
    spec = _unedited(model, base, stage)
    if isinstance(spec, TransformerBlockSubmodules):
        spec = spec.layer_specs[-1] if spec.layer_specs else _te_or_local_layer_spec(model, stage)
    return _edited(model, TransformerBlockSubmodules(layer_specs=[spec]))


def _unedited(model: GPTModelConfig, base: Any, vp_stage: int | None) -> Any:
    spec = base or default_layer_spec
    if isinstance(spec, ModuleSpec) or not callable(spec):
        return spec
    return spec(model, vp_stage=vp_stage) if "vp_stage" in inspect.signature(spec).parameters else spec(model)


def _edited(model: GPTModelConfig, block: TransformerBlockSubmodules) -> TransformerBlockSubmodules:
    block = replace(block, layer_specs=[_with_chosen_attention(model, layer) for layer in block.layer_specs])
    metadata = model.extra_checkpoint_metadata
    return add_edit(block, Edit.from_dict(metadata[METADATA_KEY]), fused_qkv=metadata.get(QKV_PATH) == FUSED)


def _with_chosen_attention(model: GPTModelConfig, layer: ModuleSpec) -> ModuleSpec:
    config = model.transformer
    is_local = config.attention_backend == AttnBackend.local
    is_rankless = config.multi_latent_attention and config.qk_layernorm and config.q_lora_rank is None
    if not (is_local or is_rankless):
        return layer
    attention = layer.submodules.self_attention
    if is_local:  # Megatron's builder does this for a layer spec only
        attention = with_core_attention(attention, DotProductAttention)
    if is_rankless:
        attention = with_rankless_query(attention, not model.extra_checkpoint_metadata.get(NO_QUERY_NORM))
    return replace(layer, submodules=replace(layer.submodules, self_attention=attention))
