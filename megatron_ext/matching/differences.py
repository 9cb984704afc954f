"""Classify the differences between two architectures by whether new weights can compensate for them."""

from collections.abc import Callable
from typing import Any

from ..families.common.architecture import BIASES, DROPOUTS, Architecture
from ..families.common.family import ConvertibleFamily
from ..settings.setting import flag_of
from .obstacles import as_flag, listed

# Field -> whether new weights can turn its old value into the new value. `convert/refit.py` makes them.
REFITTED: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(
        (*BIASES, "moe_router_enable_expert_bias", "moe_shared_expert_gate"),
        lambda old, new: not old,
    ),
    "moe_shared_expert_intermediate_size": lambda old, new: (old or 0) < (new or 0),
    "q_lora_rank": lambda old, new: old is None,
    "softmax_type": lambda old, new: (old, new) == ("off-by-one", "learnable"),
    **dict.fromkeys(
        (
            *("num_query_groups", "layernorm_zero_centered_gamma", "delta_net_zero_centered_gamma"),
            *("rotary_interleaved", "latent_norm_epsilon"),
        ),
        lambda old, new: True,
    ),
}
# Field -> the argument that it comes from, where that has another name.
_ARGUMENTS = {
    "qkv_bias": "add_qkv_bias",
    "proj_bias": "add_bias_linear",
    "mlp_bias": "add_bias_linear",
    "gated_linear_unit": "swiglu",
    "window_layers": "window_attn_skip_freq",
    "no_rope_layers": "no_rope_freq",
    "moe_layers": "moe_layer_freq",
    "delta_net_layers": "linear_attention_freq",
    "rope_scaling_factor": "use_rope_scaling",
}
# Field -> how to describe it as flags, where its value is not simply the value of a flag.
_FLAGS = {
    "proj_bias": "no --disable-bias-linear",
    "mlp_bias": "no --disable-bias-linear",
    "yarn": "YaRN (--rotary-scaling-factor)",
    "moe_experts_in_group_score": "a --moe-router-topk that is not twice --moe-router-group-topk",
    **{name: f"this {flag_of(_ARGUMENTS[name])}" for name in _ARGUMENTS if name.endswith("layers")},
    "rope_scaling_factor": "--use-rope-scaling",
    "softmax_scale": "a custom softmax scale",
    **dict.fromkeys(("mup_embedding_mult", "mup_output_mult"), "--use-mup"),
    "moe_router_quantile_scope": "quantile balancing",
}
# Field -> the prefixes of the fields that are only details of it.
_DETAILS = {
    "window_size": ("window_layers",),
    "num_experts": ("moe_",),
    "delta_net_layers": ("linear_",),
    "moe_router_group_topk": ("moe_router_num_groups", "moe_experts_in"),
    "multi_latent_attention": ("q_lora", "kv_lora", "qk_head", "qk_pos", "no_query"),
    "position_embedding_type": ("rotary_base",),
    "qk_layernorm": ("latent_norm",),
}


def refitted_fields(model: Architecture, held: Architecture) -> list[str]:
    """List the fields in which `held` differs, but for which it can be given equivalent weights."""
    pairs = ((name, getattr(model, name), getattr(held, name)) for name in REFITTED)
    return [name for name, old, new in pairs if old != new and REFITTED[name](old, new)]


def lost_fields(model: Architecture, held: Architecture) -> list[str]:
    """List the fields in which `held` computes another function."""
    harmless = {
        *DROPOUTS,
        *refitted_fields(model, held),
        *([] if model.has_dense_layers else ["ffn_hidden_size"]),
    }
    return [
        name for name, value in vars(model).items() if value != getattr(held, name) and name not in harmless
    ]


def name_losses(family: ConvertibleFamily, model: Architecture, held: Architecture) -> str:
    """Say in terms of flags what a family lacks."""
    lost = lost_fields(model, held)
    details = tuple(start for name in lost for start in _DETAILS.get(name, ()))
    flags = (
        _FLAGS.get(name) or as_flag(_ARGUMENTS.get(name, name), getattr(model, name))
        for name in lost
        if not name.startswith(details)
    )
    return f"{family.name} comes closest, but this run has {listed(flags)}"
