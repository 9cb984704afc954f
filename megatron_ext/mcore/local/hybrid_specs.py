"""Build hybrid specs for the local backend. Megatron has such specs only for Transformer Engine.

They save under the same keys, so a checkpoint moves between the backends.
"""

import copy
from dataclasses import replace

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNet2, GatedDeltaNetSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import MoETransformerLayer, get_transformer_layer_offset

from ...settings.hybrids import delta_net_layers

_NO_MLP = {"pre_mlp_layernorm": IdentityOp, "mlp": IdentityOp, "mlp_bda": IdentityFuncOp}
_NO_MIXER = {"input_layernorm": IdentityOp, "self_attention": IdentityOp, "self_attn_bda": IdentityFuncOp}


def delta_net_block_spec(config: TransformerConfig, vp_stage: int | None) -> TransformerBlockSubmodules:
    """Return a pipeline stage's layers of a GPT with `--linear-attention-freq`."""
    plain = copy.copy(config)
    plain.experimental_attention_variant = None
    block = get_gpt_decoder_block_spec(plain, False, qk_l2_norm=config.qk_l2_norm, vp_stage=vp_stage)
    mixer = GatedDeltaNet2 if config.experimental_attention_variant == "gdn2" else GatedDeltaNet
    layers = enumerate(block.layer_specs, get_transformer_layer_offset(config, vp_stage))
    replaced = delta_net_layers(vars(config))
    return replace(block, layer_specs=[_with_delta_net(x, mixer) if i in replaced else x for i, x in layers])


def stack_spec(config: TransformerConfig) -> ModuleSpec:
    """Return the layers of a `HybridModel`: attention, delta nets, MLPs and experts."""
    dense, sparse = (
        get_gpt_layer_local_spec(
            num_experts=experts,
            qk_layernorm=config.qk_layernorm,
            normalization=config.normalization,
            qk_l2_norm=config.qk_l2_norm,
        )
        for experts in (None, config.num_moe_experts)
    )
    attention = _with(dense, **_NO_MLP)
    layers = HybridStackSubmodules(
        attention_layer=attention,
        gdn_layer=_with_delta_net(attention, GatedDeltaNet),
        gdn2_layer=_with_delta_net(attention, GatedDeltaNet2),
        mlp_layer=replace(_with(dense, **_NO_MIXER), module=MLPLayer),
        moe_layer=replace(
            _with(sparse, **_NO_MIXER, sharded_state_dict_keys_map={}), module=MoETransformerLayer
        ),
        final_norm=dense.submodules.input_layernorm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


def _with_delta_net(layer: ModuleSpec, mixer: type) -> ModuleSpec:
    norm, keys = layer.submodules.input_layernorm, layer.submodules.sharded_state_dict_keys_map
    parts = GatedDeltaNetSubmodules(in_proj=ColumnParallelLinear, out_norm=norm, out_proj=RowParallelLinear)
    return _with(
        layer,
        self_attention=ModuleSpec(mixer, submodules=parts),
        sharded_state_dict_keys_map={**keys, "input_layernorm.": "self_attention.in_proj.layer_norm_"},
    )


def _with(layer: ModuleSpec, **submodules: object) -> ModuleSpec:
    return replace(layer, submodules=replace(layer.submodules, **submodules))
