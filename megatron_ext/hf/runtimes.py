"""Decide from a config whether vLLM runs a model correctly, and with which flags.

vLLM has its own code for some families. That code omits settings that no published model uses. The lists here
come from the source of vLLM 0.36.
"""

from typing import Any

from ..families.common.edit_points import DELTA_NET_LAYER
from ..geometry.edit import VALUE_EXCLUDE_SELF, Edit
from .carried.carried_code import OWN_TYPE
from .carried.layers import stated_points

_GPT_OSS, _DEEPSEEK = "gpt_oss", ("deepseek_v2", "deepseek_v3")
_NEVER_TIED = (_GPT_OSS, "glm4_moe", *_DEEPSEEK)
_ONLY_SILU = ("llama", "mistral", "qwen3", "qwen3_5_text")


def missed_by_own_code(config: Any) -> list[str]:
    """List the settings that vLLM's own code for the family ignores or refuses."""
    family, rope = config.model_type, getattr(config, "rope_parameters", None) or {}
    is_yarn = rope.get("rope_type") == "yarn"
    missed = {
        "tied embeddings": family in _NEVER_TIED and config.tie_word_embeddings,
        "activation": family in _ONLY_SILU and config.hidden_act != "silu",
        "windows": family == "qwen3" and len(set(config.layer_types)) > 1,
    }
    if family == _GPT_OSS:
        alternating = [
            ("sliding_attention", "full_attention")[i % 2] for i in range(config.num_hidden_layers)
        ]
        has_own_gain = rope.get("attention_factor") or (rope.get("mscale") and rope.get("mscale_all_dim"))
        missed |= {
            "windows": config.layer_types != alternating,
            "clamp": config.swiglu_limit != 7,
            "rotary scaling": not (is_yarn and rope.get("beta_fast") and rope.get("beta_slow"))
            or has_own_gain,
            "norm epsilon": config.rms_norm_eps != 1e-5,
            "attention without biases": not config.attention_bias,
        }
    if family in _DEEPSEEK:
        is_plain_yarn = is_yarn and rope.get("truncate", True) and not rope.get("attention_factor")
        missed |= {
            "rotary scaling": rope.get("rope_type", "default") != "default" and not is_plain_yarn,
            "norm epsilon": config.rms_norm_eps != 1e-6,  # transformers keeps 1e-6 in the latents' norms
        }
    return [name for name, applies in missed.items() if applies]


def has_experts_without_silu(config: Any) -> bool:
    """Return whether both vLLM backends would replace the experts' activation with SiLU."""
    counts = (
        getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts")
    )
    return any(counts) and getattr(config, "hidden_act", "silu") not in ("silu", "swish")


def reason_to_carry_code(config: Any) -> str:
    """Return the reason why an unedited export must not use this family, or an empty string."""
    if has_experts_without_silu(config):
        return f"vLLM would run this model's experts with SiLU in place of {config.hidden_act}"
    if config.model_type == _GPT_OSS and (missed := missed_by_own_code(config)):
        return f"vLLM's own gpt-oss ignores this model's {', '.join(missed)}"
    return ""


def vllm_command(config: Any, edit: Edit, folder: str) -> str | None:
    """Return the command that serves a model correctly, or None. `config` is the stock config."""
    config, points = config.get_text_config(), stated_points(config)
    if has_experts_without_silu(config):
        return None
    is_hybrid = DELTA_NET_LAYER in (getattr(config, "layer_types", None) or ())
    if edit.is_none and config.model_type != OWN_TYPE:
        if not missed_by_own_code(config):
            return f"vllm serve {folder}"
        return None if is_hybrid else f"vllm serve {folder} --model-impl transformers"
    excludes_self = VALUE_EXCLUDE_SELF in edit.sites
    has_sinks = config.model_type == _GPT_OSS or getattr(config, "attention_sinks", False)
    if (
        is_hybrid
        or points is None
        or points.is_found
        or edit.is_for_analysis_only
        or (excludes_self and has_sinks)
    ):
        return None
    is_unusual = has_sinks or any(
        getattr(config, x, None) for x in ("sliding_window", "attn_logit_softcapping")
    )
    needs_whole_keys = getattr(config, "kv_lora_rank", None) and (excludes_self or is_unusual)
    variable = "VLLM_MLA_DISABLE=1 " if needs_whole_keys else ""
    return f"{variable}vllm serve {folder} --trust-remote-code"
