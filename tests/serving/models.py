"""Tiny exports in sizes that vLLM's CPU backend takes."""

import torch

from megatron_ext.hf import attach_edit, load_model
from tests.support.hf_models import CONFIGS, save_tiny_model, tokens

PROMPT = tokens(36, batch=1)[0].tolist()
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 64}
_SIZES |= {"moe_intermediate_size": 64, "n_embd": 64, "n_head": 2}
LATENT = {"num_key_value_heads": 4, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
_OF_FAMILY = {
    "gpt_neox": {"num_attention_heads": 2},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
}


def save(folder, family, edit, **changes):
    """Return the stock model and the edited one, in transformers."""
    sizes = {name: size for name, size in _SIZES.items() if name in CONFIGS[family]}
    stock = save_tiny_model(folder, family, **sizes | _OF_FAMILY.get(family, {}) | changes)
    attach_edit(folder, edit)
    return stock, load_model(folder)


@torch.no_grad()
def logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
