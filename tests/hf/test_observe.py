import pytest
import torch
from torch.testing import assert_close

from megatron_ext import Edit
from megatron_ext.geometry import reference
from megatron_ext.hf import apply_edit
from megatron_ext.hf.carried import masks
from megatron_ext.hf.observe import observe
from tests.support.hf_models import WITHOUT_HYBRIDS, tiny_model, tokens


@pytest.mark.parametrize("family", WITHOUT_HYBRIDS)
@torch.no_grad()
def test_observations_agree_with_eager_attention_and_the_hidden_states(family, monkeypatch):
    monkeypatch.setattr(masks, "BLOCK_QUERIES", 5)
    model, updates, attentions = tiny_model(family), [], []
    model.set_attn_implementation("eager")
    stock = model(tokens(), output_attentions=True, output_hidden_states=True, use_cache=True)
    with observe(model, updates.append, attentions.append):
        assert_close(model(tokens()).logits, stock.logits, atol=1e-4, rtol=0)
    model(tokens())

    assert [(u.layer, u.part) for u in updates] == [
        (i, p) for i in range(3) for p in ("attention", "mlp", "block")
    ]
    attention, mlp, block = updates[3:6]
    assert_close(attention.stream, stock.hidden_states[1], atol=1e-4, rtol=0)
    assert_close(block.stream + block.update, stock.hidden_states[2], atol=1e-4, rtol=0)
    assert_close(attention.update + mlp.update, block.update)
    assert_close(mlp.stream, attention.stream + attention.update * (family != "gpt_neox"))

    for seen, weights in zip(attentions, stock.attentions, strict=True):
        assert_close(seen.weights(), weights)
        assert_close(seen.self_weight, torch.einsum("bhtt->bth", weights))
        assert_close(seen.output, torch.einsum("bhts,bshd->bthd", weights, seen.value), atol=1e-4, rtol=0)


def test_an_edited_model_shows_each_update_before_its_edit():
    model, updates = tiny_model("llama"), []
    with apply_edit(model, Edit("residual-mlp")), observe(model, updates.append):
        model(tokens())
    attention, mlp, block = updates[:3]
    assert (attention.update + mlp.update - block.update).abs().max() > 0.01
    assert_close(attention.update + reference.edit(mlp.update, mlp.stream, 0, 1), block.update)
