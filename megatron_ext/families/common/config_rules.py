"""Translate, in both directions, the settings that transformers and Megatron spell differently.

Writing never refuses: what a family cannot hold fails to come back when its config is read again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ...errors import DirgeoError
from .architecture import Architecture

type Entries = dict[str, Any]

# Megatron has no flags for these.
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


# Field of `Architecture` -> the config key under which most families keep it.
USUAL_KEYS = {
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "tied_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    **{key: key for key in ("hidden_size", "num_attention_heads", "max_position_embeddings")},
    **{key: key for key in ("vocab_size", "attention_dropout")},
}


class ConfigRule(NamedTuple):
    write: Callable[[Architecture], Entries]
    """The config's entries."""
    read: Callable[[Any], Entries]
    """The fields of `Architecture`, from a transformers config."""


def refuse(key: str, value: object, supported: object) -> NoReturn:
    raise DirgeoError(
        f"The model has {key}={value!r}, and Megatron's GPT model has only {supported}. "
        "It cannot be imported without changing what it computes."
    )


def _write_scaling(model: Architecture) -> Entries | None:
    if model.rope_scaling_factor is not None:
        return {"rope_type": "llama3", "factor": float(model.rope_scaling_factor), **LLAMA3_CONSTANTS}
    if model.rotary_seq_len_interpolation_factor is not None:
        return {"rope_type": "linear", "factor": float(model.rotary_seq_len_interpolation_factor)}
    return None


def _read_rotary(config: Any, partial: bool = False) -> Entries:
    rope = config.rope_parameters
    fields = {"rotary_base": rope["rope_theta"], "rotary_percent": rope.get("partial_rotary_factor", 1.0)}
    if fields["rotary_percent"] != 1 and not partial:
        raise DirgeoError(
            f"{config.model_type} models have no partial_rotary_factor. Remove it from the config."
        )
    match rope.get("rope_type", "default"):
        case "default":
            return fields
        case "linear":
            return {**fields, "rotary_seq_len_interpolation_factor": rope["factor"]}
        case "llama3":
            for key, value in LLAMA3_CONSTANTS.items():
                if rope[key] != value:
                    refuse(key, rope[key], value)
            return {**fields, "rope_scaling_factor": rope["factor"]}
        case other:
            refuse("rope_type", other, "flags for default, linear and llama3 that match transformers")


# These are the keys of published models. Given only `rope_parameters`, transformers 4 would use its defaults.
ROTARY = ConfigRule(
    lambda model: {"rope_theta": float(model.rotary_base or 10000), "rope_scaling": _write_scaling(model)},
    _read_rotary,
)
PARTIAL_ROTARY = ConfigRule(
    lambda model: {
        "rotary_emb_base": model.rotary_base or 10000,
        "rotary_pct": model.rotary_percent,
        "rope_scaling": _write_scaling(model),
    },
    lambda config: _read_rotary(config, partial=True),
)

ATTENTION_BIAS = ConfigRule(
    lambda model: {"attention_bias": model.qkv_bias or model.proj_bias},
    lambda config: {"qkv_bias": config.attention_bias, "proj_bias": config.attention_bias},
)


def _write_window(model: Architecture) -> Entries:
    """transformers counts the token itself, and Megatron does not."""
    return {"sliding_window": None if model.window_size is None else model.window_size + 1}


def _read_window(config: Any, layers: tuple[int, ...] | None = None) -> Entries:
    layers = tuple(range(config.num_hidden_layers)) if layers is None else layers
    if config.sliding_window is None or not layers:
        return {}
    return {"window_size": config.sliding_window - 1, "window_layers": layers}


def _write_layer_types(model: Architecture) -> Entries:
    kinds = ["sliding" if layer in model.window_layers else "full" for layer in range(model.num_layers)]
    return {**SWITCHED_WINDOW.write(model), "layer_types": [f"{kind}_attention" for kind in kinds]}


WINDOW = ConfigRule(_write_window, _read_window)
SWITCHED_WINDOW = ConfigRule(
    lambda model: {**_write_window(model), "use_sliding_window": model.window_size is not None}, _read_window
)
WINDOW_BY_LAYER = ConfigRule(
    _write_layer_types,
    lambda config: _read_window(
        config, tuple(layer for layer, kind in enumerate(config.layer_types) if kind == "sliding_attention")
    ),
)


def _write_experts(model: Architecture) -> Entries:
    return {
        "num_experts": model.num_experts or 0,
        "moe_intermediate_size": model.moe_ffn_hidden_size or 0,
        "num_experts_per_tok": model.moe_router_topk or 0,
        # A softmax over the chosen logits is the softmax over all of them, renormalised.
        "norm_topk_prob": not model.moe_router_pre_softmax,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer in range(model.num_layers) if layer not in model.moe_layers],
    }


def _read_experts(config: Any) -> Entries:
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    layers = tuple(layer for layer in sparse if layer not in config.mlp_only_layers)
    if not (config.num_experts and layers):
        return {}
    return {
        "num_experts": config.num_experts,
        "moe_layers": layers,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
    }


EXPERTS = ConfigRule(_write_experts, _read_experts)
