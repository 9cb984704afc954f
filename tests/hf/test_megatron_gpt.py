"""The family of last resort is a transformers model like any other."""

import json
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers.dynamic_module_utils import get_relative_import_files

from megatron_ext import DirgeoError, Edit
from megatron_ext.hf import attach_edit, load_model, refresh_code, save_edited
from megatron_ext.hf.carried.modeling_megatron_gpt import MegatronGPTForCausalLM
from tests.hf.exports import CLOSE, EDIT, remote
from tests.support.hf_models import DELTA_NETS, densely_edited, save_tiny_model, tiny_model, tokens

FAMILY = "megatron_gpt"
LATENT = {"kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 6, "attention_output_gate": False, "qk_l2_norm": False}


@pytest.mark.parametrize(
    "changes",
    [{}, *(pytest.param(x, marks=pytest.mark.slow) for x in (LATENT, DELTA_NETS))],
    ids=["grouped", "latent", "hybrid"],
)
def test_it_generates_under_its_edit_and_lora_trains_it(tmp_path, changes):
    reference = densely_edited(save_tiny_model(tmp_path, FAMILY, **changes), EDIT)
    attach_edit(tmp_path, EDIT)
    model, expected = remote(tmp_path), tokens(7)
    for _ in range(4):
        expected = torch.cat([expected, reference(expected).logits[:, -1:].argmax(-1)], 1)
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 4, "eos_token_id": None, "cache_implementation": cache}
        assert torch.equal(model.generate(tokens(7), **options), expected)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    output = tuned(tokens(), labels=tokens())
    output.loss.backward()
    assert all(x.grad.any() for x in tuned.parameters() if x.requires_grad)
    reference.load_state_dict(tuned.merge_and_unload().state_dict())
    assert_close(output.logits, reference(tokens()).logits, **CLOSE)
    with pytest.raises(ValueError, match="this model is edited"):
        MegatronGPTForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="this model is edited") as refusal:
        MegatronGPTForCausalLM(model.config)
    assert refusal.typename == "DirgeoError"  # the folder's copy of the class, or ours


def test_without_an_edit_it_carries_only_its_own_code_and_names_its_version(tmp_path):
    save_tiny_model(folder := tmp_path / "model", FAMILY)
    code = {path.name for path in folder.glob("*.py")}
    assert "modeling_megatron_gpt.py" in code and not code & {"modeling_dirgeo.py", "projection.py"}
    assert {Path(x).name for x in get_relative_import_files(folder / "modeling_megatron_gpt.py")} <= code
    save_edited(folder, copied := tmp_path / "copy", Edit("none"))
    (copied / "megatron_gpt_mlp.py").unlink()
    assert refresh_code(copied).is_none and {path.name for path in copied.glob("*.py")} == code
    config = json.loads((folder / "config.json").read_text())
    config["dirgeo_format"]["version"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(DirgeoError, match="Upgrade dirgeo"):
        load_model(folder)


@pytest.mark.parametrize("changes", [{}, {"attention_sinks": False, "attn_logit_softcapping": 1.0}])
def test_a_kernel_that_may_ignore_sinks_or_softcapping_is_refused(changes):
    model = tiny_model(FAMILY, **changes)
    assert model.config._attn_implementation == "eager"
    model.set_attn_implementation("sdpa")
    with pytest.raises(DirgeoError, match="Use 'eager' or 'flex_attention'"):
        model(tokens())


@pytest.mark.parametrize("is_gated", [True, False])
def test_the_eager_experts_are_the_grouped_ones(is_gated):
    model, results = tiny_model(FAMILY, mlp_bias=True, gated_linear_unit=is_gated), []
    for implementation in ("eager", "grouped_mm"):
        model.set_experts_implementation(implementation)
        loss = model(tokens(), labels=tokens()).loss
        results.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_close(*results, **CLOSE)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_an_older_transformers_refuses_only_this_family(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "own", FAMILY)
    save_tiny_model(tmp_path / "stock")
    monkeypatch.delitem(sys.modules, MegatronGPTForCausalLM.__module__)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "5.21.0")
    loading = runpy.run_module("megatron_ext.hf.loading")
    assert loading["load_model"](tmp_path / "stock").config.model_type == "llama"
    with pytest.raises(DirgeoError, match=r"pip install 'transformers>=5\.27'"):
        loading["load_model"](tmp_path / "own")
