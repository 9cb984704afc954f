"""Put the edit into the run's model config, from where it reaches both the layers and the checkpoint."""

import copy
import inspect
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, _get_block_submodules
from megatron.training.argument_utils import gpt_config_from_args, hybrid_config_from_args
from megatron.training.models.gpt import GPTModelConfig, _te_or_local_layer_spec, default_layer_spec
from megatron.training.models.hybrid import HybridModelBuilder, HybridModelConfig, resolve_hybrid_stack_spec

from ..checkpoints.record import METADATA_KEY
from ..geometry.edit import Edit
from ..mcore import add_edit
from ..mcore.attention import with_core_attention
from ..mcore.hybrid import is_recurrent
from ..mcore.latent_query import with_rankless_query
from ..mcore.local import hybrid_specs
from ..mcore.qkv.paths import FUSED
from ..mcore.zero_output import with_zero_output
from ..settings.hybrids import DELTA_NET_VARIANTS

NO_QUERY_NORM = "dirgeo_no_query_norm"
QKV_PATH = "dirgeo_qkv_path"
ZERO_OUTPUT = "dirgeo_zero_attention_output"
_SOFTMAX_SLOTS = ("attention_layer", "mla_layer", "mla_fused_down_proj_layer")


@dataclass(kw_only=True)
class EditedHybridConfig(HybridModelConfig):
    """A hybrid's config whose builder adds the edit when it builds the model.

    Megatron's config accepts only a finished spec, and a checkpoint cannot store a spec that has our classes.
    """

    builder: ClassVar[str] = "megatron_ext.training.model.EditedHybridBuilder"

    def get_builder_cls(self) -> type:
        return EditedHybridBuilder  # Megatron finds only its own builders by name


class EditedHybridBuilder(HybridModelBuilder):
    def build_model(self, *args: Any, **kwargs: Any) -> Any:
        model = copy.copy(self._model_config)
        model.hybrid_stack_spec = edited_stack_spec(model)
        return HybridModelBuilder(model).build_model(*args, **kwargs)


def model_config(args: Namespace) -> GPTModelConfig | EditedHybridConfig:
    if args.hybrid_layer_pattern:
        return hybrid_config_from_args(args, model_config_cls=EditedHybridConfig)
    return gpt_config_from_args(args)


def put_metadata(model: GPTModelConfig, key: str, value: object) -> None:
    """Add a value that every checkpoint saves, and that the functions below can read."""
    model.extra_checkpoint_metadata = {**(model.extra_checkpoint_metadata or {}), key: value}


def put_edit(model: GPTModelConfig | EditedHybridConfig, edit: Edit) -> None:
    put_metadata(model, METADATA_KEY, edit.to_dict())
    if isinstance(model, EditedHybridConfig):
        return
    base = model.transformer_layer_spec
    model.transformer_layer_spec = partial(edited_block_spec, base=base)
    if model.transformer.mtp_num_layers and model.mtp_layer_spec is None:
        model.mtp_layer_spec = partial(prediction_layer_spec, base=base)


def edited_block_spec(
    model: GPTModelConfig, vp_stage: int | None = None, *, base: Any = None
) -> TransformerBlockSubmodules:
    """Add the edit to Megatron's default spec, or to `--spec`. It is the edit that checkpoints will save."""
    block = _get_block_submodules(model.transformer, _unedited(model, base, vp_stage), vp_stage)
    return _edited(model, block)


def edited_stack_spec(model: HybridModelConfig) -> ModuleSpec:
    return _with_saved_edit(model, _unedited_stack(model))


def prediction_layer_spec(model: GPTModelConfig, *, base: Any = None) -> TransformerBlockSubmodules:
    """Return Megatron's layer for multi-token prediction, with our attention and no edit.

    The layer is wrapped in a block, because Megatron accepts a subclass of the layer only inside a block.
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
    config = model.transformer
    has_delta_net = config.experimental_attention_variant in DELTA_NET_VARIANTS
    if base is None and has_delta_net and config.transformer_impl == "local":
        return hybrid_specs.delta_net_block_spec(config, vp_stage)
    spec = base or default_layer_spec
    if isinstance(spec, ModuleSpec) or not callable(spec):
        return spec
    return spec(model, vp_stage=vp_stage) if "vp_stage" in inspect.signature(spec).parameters else spec(model)


def _unedited_stack(model: HybridModelConfig) -> ModuleSpec:
    config = model.transformer
    if model.hybrid_stack_spec is None and config.transformer_impl == "local":
        return hybrid_specs.stack_spec(config)
    stack = resolve_hybrid_stack_spec(model)
    if config.attention_backend != AttnBackend.local:
        return stack
    slots = {name: getattr(stack.submodules, name) for name in _SOFTMAX_SLOTS}
    layers = {name: _with_attention(layer, _on_torch) for name, layer in slots.items() if layer}
    return replace(stack, submodules=replace(stack.submodules, **layers))


def _edited(model: GPTModelConfig, block: TransformerBlockSubmodules) -> TransformerBlockSubmodules:
    block = replace(block, layer_specs=[_with_chosen_attention(model, layer) for layer in block.layer_specs])
    return _with_saved_edit(model, block)


def _with_saved_edit(model: GPTModelConfig | HybridModelConfig, spec: Any) -> Any:
    metadata = model.extra_checkpoint_metadata
    return add_edit(spec, Edit.from_dict(metadata[METADATA_KEY]), fused_qkv=metadata.get(QKV_PATH) == FUSED)


def _with_chosen_attention(model: GPTModelConfig, layer: ModuleSpec) -> ModuleSpec:
    config = model.transformer
    if config.attention_backend == AttnBackend.local:  # Megatron's builder does this for a layer spec only
        layer = _with_attention(layer, _on_torch)
    if config.multi_latent_attention and config.qk_layernorm and config.q_lora_rank is None:
        has_norm = not model.extra_checkpoint_metadata.get(NO_QUERY_NORM)
        layer = _with_attention(layer, lambda attention: with_rankless_query(attention, has_norm))
    if model.extra_checkpoint_metadata.get(ZERO_OUTPUT):
        layer = _with_attention(layer, with_zero_output)
    return layer


def _on_torch(attention: ModuleSpec) -> ModuleSpec:
    return with_core_attention(attention, DotProductAttention)


def _with_attention(layer: ModuleSpec, change: Callable[[ModuleSpec], ModuleSpec]) -> ModuleSpec:
    if is_recurrent(attention := layer.submodules.self_attention):
        return layer
    return replace(layer, submodules=replace(layer.submodules, self_attention=change(attention)))
