"""Turn an `Architecture` into the Megatron arguments and flags that build it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...families.common.architecture import TANH_GELU, Architecture
from ...families.common.config_rules import refuse

# (activation, gated) -> arguments. Megatron's fused GELU is the tanh form.
_ACTIVATIONS: dict[tuple[str, bool], dict[str, bool]] = {
    (TANH_GELU, False): {"bias_gelu_fusion": True},
    ("gelu", False): {"bias_gelu_fusion": False},
    ("relu2", False): {"squared_relu": True, "bias_gelu_fusion": False},
    ("silu", True): {"swiglu": True},
    ("quick_gelu", True): {"quick_geglu": True, "bias_gelu_fusion": False},
}
_SAME_NAME = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "max_position_embeddings", "position_embedding_type", "normalization"),
    *("layernorm_epsilon", "qk_layernorm", "attention_dropout", "hidden_dropout", "vocab_size"),
    *("num_experts", "moe_ffn_hidden_size", "moe_router_topk", "moe_router_pre_softmax"),
)
# Arguments that are on unless a flag turns them off.
_OFF_FLAGS = {"add_bias_linear": "--disable-bias-linear", "bias_gelu_fusion": "--no-bias-gelu-fusion"}
_OTHER_FLAGS = {"layernorm_epsilon": "--norm-epsilon"}


def as_megatron_has_it(model: Architecture) -> Architecture:
    """Megatron's one flag gives a bias to every linear layer. Those that the model lacks will be zeros."""
    if not (model.proj_bias or model.mlp_bias):
        return model
    if model.num_experts:
        refuse("attention_bias", True, "biases that the router and the experts would get too")
    return replace(model, qkv_bias=True, proj_bias=True, mlp_bias=True)


def arguments_for(model: Architecture) -> dict[str, Any]:
    if (activation := _ACTIVATIONS.get((model.activation, model.gated_linear_unit))) is None:
        choices = [name for name, gated in _ACTIVATIONS if gated == model.gated_linear_unit]
        refuse("activation", model.activation, f"flags for {', '.join(choices)} in such an MLP")
    arguments: dict[str, Any] = {
        **{name: getattr(model, name) for name in _SAME_NAME},
        "group_query_attention": model.num_query_groups != model.num_attention_heads,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "add_bias_linear": model.mlp_bias,
        "add_qkv_bias": model.qkv_bias,
        **activation,
    }
    if model.position_embedding_type == "rope":
        arguments |= {
            "rotary_base": _whole("rope_theta", model.rotary_base),
            "rotary_percent": model.rotary_percent,
            "rotary_seq_len_interpolation_factor": _whole(
                "factor", model.rotary_seq_len_interpolation_factor
            ),
            "use_rope_scaling": model.rope_scaling_factor is not None,
            "rope_scaling_factor": model.rope_scaling_factor,
        }
    if model.window_size is not None:
        arguments["window_size"] = (model.window_size, 0)
        arguments["window_attn_skip_freq"] = _pattern(model.window_layers, model.num_layers)
    if model.num_experts:
        arguments["moe_layer_freq"] = _pattern(model.moe_layers, model.num_layers)
    return {name: value for name, value in arguments.items() if value is not None}


def _whole(key: str, value: float | None) -> int | None:
    if value is not None and value != int(value):
        refuse(key, value, "a flag for whole numbers")
    return None if value is None else int(value)


def _pattern(layers: tuple[int, ...], num_layers: int) -> list[int] | None:
    return None if len(layers) == num_layers else [int(layer in layers) for layer in range(num_layers)]


def flags_for(arguments: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        flag = _OTHER_FLAGS.get(name, f"--{name.replace('_', '-')}")
        if name in _OFF_FLAGS:
            words += [] if value else [_OFF_FLAGS[name]]
        elif isinstance(value, bool):
            words += [flag] if value else []
        elif isinstance(value, tuple | list):
            joined = ",".join(map(str, value))
            words += [flag, f"[{joined}]" if isinstance(value, list) else joined]
        else:
            words += [flag, str(value)]
    return words
