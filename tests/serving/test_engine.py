"""vLLM, with no dirgeo installed, computes an export's edit or refuses it. Its CPU kernels are a stand-in."""

import json
import re
import shutil

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.families import CONVERTIBLE
from megatron_ext.hf import load_model, refresh_code
from tests.serving.environment import ROOT
from tests.serving.models import LATENT, PROMPT, logprobs, save
from tests.support.hf_models import CONFIGS, DELTA_NETS, HYBRIDS

pytestmark = pytest.mark.vllm

ALL = Edit(["value-full", "residual-attn", "residual-mlp"])
EXCLUDE = Edit("value-exclude-self")
JOINT = Edit(["value-exclude-self", "residual-mlp"], 0.25, 0.75, scope="joint", layers="1:")
COMPILED = {"enforce_eager": False}
TP = {
    "tensor_parallel_size": 2,
    "variables": {"TORCHDYNAMO_DISABLE": "1"},
}  # or vLLM compiles even when eager
PP = {**TP, "tensor_parallel_size": 1, "pipeline_parallel_size": 2}
# The only size that vLLM caches as latents.
LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
ANY_SINKS = {"variables": {"STAND_IN_FLASH_ATTENTION": "0"}}  # FlashAttention has none in fp32
NO_SINKS = {"attention_sinks": False}
WHOLE_KEYS = {"variables": {"VLLM_MLA_DISABLE": "1"}}
OWN_LATENTS = {**NO_SINKS, **LATENT, **LATENTS, "attention_output_gate": False, "qk_l2_norm": False}
OWN_LATENTS |= {"layer_types": None, "sliding_window": None, "head_dim": 64, "softmax_scale": 0.05}
NORMED = {"qk_layernorm": True, "q_lora_rank": 16}
SERVED = [name for name in CONVERTIBLE if name not in HYBRIDS]
NO_DELTA_NETS = {"layer_types": ["full_attention"] * 3}
CASES = {
    **{site: ("llama", Edit(site), {}, {}) for site in ("value-full", "residual-attn", "residual-mlp")},
    "value-exclude-self": ("llama", EXCLUDE, {}, {}),
    "value-full, joint": ("llama", Edit("value-full", scope="joint"), {}, {}),
    "value-exclude-self, joint": ("llama", JOINT, {}, {}),
    **{name: (name, (ALL, JOINT)[i % 2], {}, {}) for i, name in enumerate(SERVED) if name != "llama"},
    **{f"{name} without delta nets": (name, ALL, NO_DELTA_NETS, {}) for name in HYBRIDS},
    "gpt_oss": ("gpt_oss", ALL, {}, ANY_SINKS),
    "megatron_gpt": ("megatron_gpt", ALL, {}, ANY_SINKS),
    "megatron_gpt, exclude-self": ("megatron_gpt", JOINT, NO_SINKS, {}),
    "megatron_gpt, TP 2": ("megatron_gpt", ALL, NO_SINKS, TP),
    "megatron_gpt, PP 2": ("megatron_gpt", ALL, NO_SINKS, PP),
    "megatron_gpt, a cache of latents": ("megatron_gpt", ALL, OWN_LATENTS | NORMED, {}),
    "megatron_gpt, whole keys": ("megatron_gpt", EXCLUDE, OWN_LATENTS, WHOLE_KEYS),
    "deepseek_v3, a cache of latents": ("deepseek_v3", ALL, LATENTS, {}),
    "deepseek_v3, whole keys": ("deepseek_v3", EXCLUDE, LATENTS, WHOLE_KEYS),
    "windows, and head sizes that do not divide": ("qwen2", JOINT, {"head_dim": 64}, {}),
    "TP 2": ("llama", JOINT, {}, TP),
    "TP 2, experts": ("qwen2_moe", ALL, {}, TP),
    "PP 2": ("llama", ALL, {}, PP),
    "compiled": ("llama", Edit(["value-exclude-self", "residual-attn", "residual-mlp"]), {}, COMPILED),
}


def errors(passes, model):
    assert not isinstance(passes, str), passes
    pairs = ((torch.tensor(each["logprobs"]), logprobs(model, each["ids"])) for each in passes)
    return max((served - whole[-len(served) :]).abs().max().item() for served, whole in pairs)


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities_are_those_of_transformers(engine, tmp_path, case):
    family, edit, changes, options = CASES[case]
    stock, edited = save(tmp_path, family, edit, **changes)
    passes = engine(tmp_path, PROMPT, **options)
    error, unedited = errors(passes, edited), errors(passes, stock)
    print(f"RESULT {case}: {error:.1e}; stock {unedited:.2f}; {passes[1]['cached']} cached")
    assert error < 1e-4 and unedited > 0.1
    # Beside windows, vLLM gives layers with narrower heads longer blocks, which this prompt does not fill.
    has_long_blocks = edit == JOINT and "layer_types" in CONFIGS[family]
    # On a CPU, vLLM turns the prefix cache off for a cache of latents.
    assert passes[1]["cached"] == 32 or has_long_blocks or "a cache of latents" in case


SWIGLU = {"glu_linear_offset": 0.0, "moe_shared_expert_intermediate_size": 64, "moe_shared_expert_gate": True}
UNEDITED = {
    "unusual": ("megatron_gpt", {}, {}),
    "compiled": ("megatron_gpt", {"num_moe_experts": None, "moe_layers": None}, COMPILED),
    "fused experts": ("megatron_gpt", SWIGLU | {"moe_router_topk_scaling_factor": 2.5}, {}),
    "softcapping": ("megatron_gpt", NO_SINKS | {"attn_logit_softcapping": 0.8, "rope_interleave": True}, {}),
    "other norms": (
        "megatron_gpt",
        {"normalization": "LayerNorm", "zero_centered_gamma": True, "qk_l2_norm": False, "qk_layernorm": True}
        | {"mlp_bias": True, "qkv_bias": True, "gated_linear_unit": False, "hidden_act": "relu2"},
        {},
    ),
    "zero-centred RMSNorm": ("megatron_gpt", {"zero_centered_gamma": True, "rope_layers": [1]}, {}),
    "gpt_oss": ("gpt_oss", {}, {"model_impl": "transformers"}),
}


@pytest.mark.parametrize("case", UNEDITED)
def test_an_unedited_model_that_vllm_has_no_code_for(engine, tmp_path, case):
    family, changes, options = UNEDITED[case]
    stock, _ = save(tmp_path, family, Edit("none"), **changes)
    error = errors(engine(tmp_path, PROMPT, **ANY_SINKS, **options), stock)
    print(f"RESULT {case}: {error:.1e}")
    assert error < 1e-4


def test_exclude_self_in_fp16(engine, tmp_path):
    stock, edited = save(tmp_path, "llama", EXCLUDE)
    passes = engine(tmp_path, PROMPT, dtype="float16")
    error, unedited = errors(passes, edited), errors(passes, stock)
    ids = passes[0]["ids"]
    rounding = (logprobs(edited, ids) - logprobs(load_model(tmp_path, torch.float16), ids)).abs().max()
    print(f"RESULT fp16: {error:.1e}; transformers in fp16 {rounding:.1e}; stock {unedited:.2f}")
    assert error < 3 * rounding < unedited / 5


REFUSED = {
    "the stock architecture": ("qwen3", ALL, {}, {"hf_overrides": {"architectures": ["Qwen3ForCausalLM"]}}),
    "vLLM's own name": ("qwen3", ALL, {}, {"hf_overrides": {"architectures": ["InternLM3ForCausalLM"]}}),
    "the stock type": ("qwen3", ALL, {}, {"hf_overrides": {"model_type": "qwen3"}}),
    "an edit for analysis": ("llama", Edit("drop-diagonal"), {}, {}),
    "other experts than SiLU": ("mixtral", ALL, {"hidden_act": "quick_gelu"}, {}),
    "exclude-self on latents": ("deepseek_v3", EXCLUDE, LATENTS, {}),
    "exclude-self with sinks": ("gpt_oss", EXCLUDE, {}, ANY_SINKS),
    "sinks on FlashAttention 2": ("llama", EXCLUDE, {}, {"variables": {"STAND_IN_FLASH_ATTENTION": "2"}}),
    "128 sinks": ("llama", EXCLUDE, {"num_attention_heads": 128, "hidden_size": 128}, {}),
}
REMEDIES = [
    *["from --hf-overrides"] * 3,
    *["Run this model with transformers"] * 2,
    "VLLM_MLA_DISABLE=1",
    "Run this model with transformers",
    *["Pass --attention-backend TRITON_ATTN"] * 2,
]


@pytest.mark.parametrize(("case", "remedy"), [*zip(REFUSED, REMEDIES, strict=True)], ids=list(REFUSED))
def test_what_cannot_work_is_refused_at_load_with_a_remedy(engine, tmp_path, case, remedy):
    family, edit, changes, options = REFUSED[case]
    save(tmp_path, family, edit, **changes)
    assert remedy in engine(tmp_path, PROMPT, **options)


@pytest.mark.parametrize(
    ("family", "edit"), [*((name, ALL) for name in HYBRIDS), ("megatron_gpt", Edit("none"))], ids=str
)
def test_a_hybrid_that_needs_its_own_code_is_refused_by_name(engine, tmp_path, family, edit):
    save(tmp_path, family, edit, **DELTA_NETS)
    assert re.search(f"vLLM cannot serve .* {family} model.*recurrent layers", engine(tmp_path, PROMPT))


def test_a_layer_notices_when_vllm_no_longer_calls_the_edit(engine, tmp_path):
    save(tmp_path, "llama", Edit("value-full", layers="1:"))
    code = (tmp_path / "vllm_edit.py").read_text()
    (tmp_path / "vllm_edit.py").write_text(code.replace('name != "attn"', 'name != "moved"'))
    assert "Layer 1 ran without its value-full edit" in engine(tmp_path, PROMPT)


def test_a_released_export_is_refused_and_is_served_once_refreshed(engine, tmp_path):
    shutil.unpack_archive(ROOT / "tests/released/6e6fa9d.tar.xz", tmp_path / "released", filter="data")
    # Its own sizes are too small for vLLM's CPU backend, so its code goes beside other weights.
    _, edited = save(folder := tmp_path / "model", "llama", JOINT)
    for path in folder.glob("*.py"):
        path.unlink()
    for path in (tmp_path / "released/runs/edited/hf").glob("*.py"):
        shutil.copy(path, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["auto_map"]["AutoModelForSequenceClassification"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "cannot run inside attn_implementation='vllm'" in engine(folder, PROMPT)
    refresh_code(folder)
    assert errors(engine(folder, PROMPT), edited) < 1e-4
