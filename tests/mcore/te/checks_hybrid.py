"""Megatron's own hybrid stack spec, on Transformer Engine, against its GPT block with the same weights."""

import torch

from megatron_ext import Edit
from tests.support.megatron import make_config

# isort: split
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_ext.mcore import add_edit

SETTINGS = {
    "transformer_impl": "transformer_engine",
    "attention_backend": AttnBackend.fused,
    "kv_channels": 64,
    "fp16": True,
    "params_dtype": torch.float16,
    "hidden_size": 32,
    "init_method_std": 0.2,
}


def check_the_stack_spec_computes_the_edited_gpt():
    x = torch.randn(16, 2, 32, generator=torch.Generator().manual_seed(0)).half()
    model_parallel_cuda_manual_seed(0)
    outputs, weights = {}, None
    for site in ("none", "value-full", "value-exclude-self", "residual-attn", "residual-mlp"):
        spec = add_edit(get_gpt_layer_with_transformer_engine_spec(), Edit(site))
        block = TransformerBlock(make_config(num_layers=1, **SETTINGS), spec, post_layer_norm=False)
        weights = weights or {name.split(".", 2)[2]: p.detach() for name, p in block.named_parameters()}
        stack = build_module(
            add_edit(hybrid_stack_spec, Edit(site)),
            make_config(num_layers=2, is_hybrid_model=True, **SETTINGS),
            layer_type_list=list("*-"),
            post_layer_norm=False,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        for name, parameter in (*block.named_parameters(), *stack.named_parameters()):
            parameter.data.copy_(weights[name.split(".", 2)[2]])
        outputs[site] = stack(x, None)
        torch.testing.assert_close(outputs[site], block(x, None))
        assert site == "none" or (outputs[site] - outputs["none"]).abs().max() > 0.1
