"""A layer spec for `--spec`. Megatron's GPT model does not pick hyper-connections (mHC) by itself."""

from dataclasses import replace

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import HyperConnectionTransformerLayer

plain = get_gpt_layer_with_transformer_engine_spec()
slots = dict.fromkeys(["self_attention_hyper_connection", "mlp_hyper_connection"], HyperConnectionModule)
hyper_connections = replace(
    plain, module=HyperConnectionTransformerLayer, submodules=replace(plain.submodules, **slots)
)
