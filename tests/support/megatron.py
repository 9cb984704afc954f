"""Build Megatron-Core layers on a forked rank. Import this module only there."""

import torch

from megatron_ext.compat import prepare_megatron

prepare_megatron()

from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig  # noqa: E402
from megatron.core.transformer.transformer_block import TransformerBlock  # noqa: E402

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()

TINY = {
    "num_layers": 3,
    "hidden_size": 24,
    "num_attention_heads": 6,
    "num_query_groups": 2,
    "kv_channels": 8,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "transformer_impl": "local",
}


def make_config(**settings):
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    return kind(**TINY | settings)


def local_spec():
    return get_gpt_layer_local_spec()


def make_block(spec, **settings):
    """A block whose weights, biases and norms are random, and the same for every spec."""
    model_parallel_cuda_manual_seed(0)
    block = TransformerBlock(make_config(**settings), spec, post_layer_norm=False)
    torch.manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return block
