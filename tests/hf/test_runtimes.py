"""A card names a command that serves its model rightly, and no export is left to wrong code in vLLM."""

import pytest
import transformers

from megatron_ext import Edit
from megatron_ext.hf.runtimes import vllm_command
from tests.support.hf_models import CONFIGS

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
