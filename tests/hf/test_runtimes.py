"""A card names a command that serves its model rightly, and no export is left to wrong code in vLLM."""

import pytest
import transformers

from megatron_ext import Edit
from megatron_ext.convert import import_model
from megatron_ext.hf import load_model
from megatron_ext.hf.runtimes import vllm_command
from tests.convert.conversions import export
from tests.support.hf_models import CONFIGS, tiny_model, tokens

NONE, FULL, EXCLUDE = Edit("none"), Edit("value-full"), Edit("value-exclude-self")
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 8}
PUBLISHED = {"swiglu_limit": 7.0}
PLAIN, OTHER_BACKEND, OWN_CODE = (
    f"vllm serve F{x}" for x in ("", " --model-impl transformers", " --trust-remote-code")
)


@pytest.mark.parametrize(
    ("family", "changes", "edit", "command"),
    [
        ("llama", {}, NONE, PLAIN),
        ("llama", {"hidden_act": "gelu"}, NONE, OTHER_BACKEND),
        ("deepseek_v3", {}, NONE, PLAIN),
        ("deepseek_v3", {"rms_norm_eps": 1e-5}, NONE, OTHER_BACKEND),
        ("deepseek_v3", {}, FULL, OWN_CODE),
        ("deepseek_v3", {}, EXCLUDE, f"VLLM_MLA_DISABLE=1 {OWN_CODE}"),
        ("glm4_moe", {"tie_word_embeddings": True}, NONE, OTHER_BACKEND),
        ("gpt_oss", PUBLISHED, NONE, PLAIN),
        ("gpt_oss", {}, FULL, OWN_CODE),
        ("gpt_oss", {}, EXCLUDE, None),
        ("megatron_gpt", {"hidden_act": "gelu"}, NONE, OWN_CODE),
        ("mixtral", {"hidden_act": "gelu"}, FULL, None),
        ("qwen3_next", {}, NONE, PLAIN),
        ("qwen3_next", {}, FULL, None),
    ],
    ids=str,
)
def test_the_cards_command(family, changes, edit, command):
    assert (
        vllm_command(transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes), edit, "F")
        == command
    )


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gpt_oss", {}, "clamp"),
        (
            "gpt_oss",
            PUBLISHED | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
            "windows",
        ),
        (
            "gpt_oss",
            PUBLISHED | {"rms_norm_eps": 1e-2, "tie_word_embeddings": True},
            "tied embeddings, norm epsilon",
        ),
        (
            "gpt_oss",
            PUBLISHED | {"rope_parameters": YARN | {"attention_factor": 1.5}},
            "rotary scaling",
        ),
        ("mixtral", {"hidden_act": "quick_gelu"}, "SiLU in place of quick_gelu"),
    ],
    ids=str,
)
def test_an_export_that_vllm_would_get_wrong_carries_its_code(tmp_path, family, changes, reason):
    (model := tiny_model(family, **changes)).save_pretrained(tmp_path / "source")
    import_model(tmp_path / "source", tmp_path / "run", verify=False)
    exported = export(tmp_path / "run", out := tmp_path / "out", verify=False)
    assert exported.family == "Megatron GPT" and reason in exported.notes[0]
    assert (load_model(out)(tokens()).logits - model(tokens()).logits).abs().max() < 1e-4
    assert "--trust-remote-code`" in (out / "README.md").read_text()
