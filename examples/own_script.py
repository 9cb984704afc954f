"""Use the layer spec from your own script: build a small edited GPT, and take one backward pass.

python examples/own_script.py
"""

import torch

from megatron_ext import Edit
from megatron_ext.compat import prepare_megatron


def main() -> None:
    prepare_megatron()  # lets Megatron run with no GPU; on one, your script does not need it
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    from megatron_ext.mcore import add_edit

    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    spec = add_edit(get_gpt_layer_local_spec(), Edit("value-full", layers="1:"))

    config = TransformerConfig(num_layers=2, hidden_size=64, num_attention_heads=4, transformer_impl="local")
    model = GPTModel(config, spec, vocab_size=128, max_sequence_length=32).cuda()
    tokens, positions = torch.randint(128, (2, 33)).cuda(), torch.arange(32).expand(2, -1).cuda()
    loss = model(tokens[:, :-1], positions, attention_mask=None, labels=tokens[:, 1:]).mean()
    loss.backward()
    print(f"loss {loss.item():.3f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
