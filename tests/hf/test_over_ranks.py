"""A saved model computes on two ranks what it does on one, under transformers' own parallelism."""

from functools import partial

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.hf import attach_edit, load_model
from megatron_ext.hf.loading import model_class
from tests.hf.test_megatron_gpt import LATENT
from tests.support.hf_models import DELTA_NETS, save_tiny_model, tokens
from tests.support.ranks import on_ranks

NONE, EDIT = Edit("none"), Edit(["value-exclude-self", "residual-mlp"], 0.25)
NORMS = {"qk_layernorm": True, "qk_l2_norm": False, "normalization": "LayerNorm"}
BIASES = {"qkv_bias": True, "output_bias": True, "mlp_bias": True}
SHARED = {"moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
# Each also has sinks, learned positions, a multiplier, windows and experts.
MODELS = {
    "grouped": ("megatron_gpt", NORMS | BIASES | SHARED, NONE),
    "tied": ("megatron_gpt", {"tie_word_embeddings": True}, EDIT),
    "latent": ("megatron_gpt", LATENT | NORMS | {"q_lora_rank": 8}, NONE),
    "latent, edited": ("megatron_gpt", LATENT, EDIT),
    "hybrid": ("megatron_gpt", DELTA_NETS, NONE),
    "stock, edited": ("qwen3", {}, EDIT),
}


def results(model, with_gradients):
    ids = tokens()
    with torch.no_grad():
        # transformers' own families cannot generate from padded prompts in a pipeline.
        mask = torch.ones(2, 4, dtype=torch.long).triu(-1 if "megatron" not in model.config.model_type else 0)
        options = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True}
        steps = model.generate(
            ids[:, :4], attention_mask=mask, return_dict_in_generate=True, **options
        ).logits
        found = {"logits": model(ids).logits, "generated": torch.stack(steps)}
    if with_gradients:  # transformers' pipeline has none
        model(ids, labels=ids).loss.backward()
        found |= {name: x.grad for name, x in model.named_parameters()}
    return {name: (x.full_tensor() if hasattr(x, "full_tensor") else x).numpy() for name, x in found.items()}


def split(folder, kind):
    from transformers.distributed import DistributedConfig

    torch._C._get_accelerator = lambda *_: torch.device("cpu")  # a CUDA build with no GPU
    torch.distributed.init_process_group("gloo")
    options = {"distributed_config": DistributedConfig(**{f"{kind}_size": 2})}
    return {
        name: results(
            model_class(folder / name).from_pretrained(folder / name, **options).eval(), kind == "tp"
        )
        for name in MODELS
    }


@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_two_ranks_give_the_logits_the_tokens_and_the_gradients_of_one(tmp_path, kind):
    for name, (family, changes, edit) in MODELS.items():
        save_tiny_model(tmp_path / name, family, vocab_size=258, **changes)
        attach_edit(tmp_path / name, edit)
    expected = {name: results(load_model(tmp_path / name), kind == "tp") for name in MODELS}
    for found in on_ranks(partial(split, tmp_path, kind), 2):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
