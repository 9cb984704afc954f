"""Read a checkpoint's saved settings as an `Architecture`, and refuse those that an export would lose."""

from collections.abc import Collection, Mapping
from typing import Any

from ...errors import DirgeoError
from ...families.common.architecture import TANH_GELU, Architecture
from ...settings.table import ROWS, SETTINGS
from .checkpoint import Checkpoint

# Field of Megatron's model config -> the argument that it comes from.
_ARGUMENT_OF = {
    "num_moe_experts": "num_experts",
    "seq_length": "max_position_embeddings",
    "vocab_size": "padded_vocab_size",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
_ACTIVATIONS = {
    "torch._C._nn.gelu": "gelu",
    "torch.nn.functional.silu": "silu",
    "megatron.core.activations.squared_relu": "relu2",
    "megatron.core.fusions.fused_bias_geglu.quick_gelu": "quick_gelu",
}
_OWN_SPEC = "megatron_ext.training.model.edited_block_spec"
_OWN_PREFIXES = ("dirgeo_", "deepspeed")


def saved_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """By the arguments' names. Where the model config was saved too it has the last word."""
    settings = dict(checkpoint.arguments)
    if not settings.get("group_query_attention"):
        settings["num_query_groups"] = None
    settings["share_embeddings_and_output_weights"] = not settings.get("untie_embeddings_and_output_weights")
    settings["gated_linear_unit"] = bool(settings.get("swiglu") or settings.get("quick_geglu"))
    settings["bias_activation_fusion"] = settings.get("bias_gelu_fusion")
    settings |= {_ARGUMENT_OF.get(name, name): value for name, value in _config_fields(checkpoint).items()}
    spec: Any = settings.get("transformer_layer_spec")
    if settings.get("spec") or (_target(spec) == _OWN_SPEC and spec.get("base") is None):
        settings["transformer_layer_spec"] = None  # it says no more than `spec` does
    return settings


def _config_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    return {**checkpoint.model_config, **(checkpoint.model_config.get("transformer") or {})}


def _target(value: Any) -> Any:
    """run_config.yaml writes a function or an object as a mapping with its import path."""
    return value.get("_target_", value) if isinstance(value, Mapping) else value


def check_settings(
    checkpoint: Checkpoint, settings: Mapping[str, Any], ignored: Collection[str]
) -> list[str]:
    """Refuse every setting that the export would lose. Returns notes on those that it cannot judge."""
    unknown_fields = [name for name in _config_fields(checkpoint) if name not in SETTINGS and settings[name]]
    lost = [setting.name for setting in ROWS if not setting.exportable and setting.is_on(settings)]
    if settings.get("num_experts") and _saves_experts_scrambled(settings):
        lost.append("moe_mlp_glu_interleave_size")
    for names, fault in ((lost, "no Hugging Face family has"), (unknown_fields, "dirgeo does not know")):
        if names := [name for name in names if name not in ignored]:
            listed = ", ".join(f"{name} = {_target(settings[name])}" for name in names)
            raise DirgeoError(
                f"The model was trained with {listed}, which {fault}.\n"
                f"If the logits do not depend on it, pass --ignore-setting {' '.join(names)}."
            )
    notes = [f"Exported as if {name} were not set." for name in (*lost, *unknown_fields)]
    if foreign := sorted(
        name
        for name, value in checkpoint.arguments.items()
        if value and not (name in (*SETTINGS, *ignored, *unknown_fields) or name.startswith(_OWN_PREFIXES))
    ):
        notes.append(
            f"The run had arguments that Megatron 0.21 does not: {', '.join(foreign)}. "
            "If one of them changes the model, both the export and its verification miss it."
        )
    return notes


def _saves_experts_scrambled(settings: Mapping[str, Any]) -> bool:
    """Megatron undoes the interleaving when it saves, though only its grouped experts compute with it."""
    grouped = settings.get("moe_grouped_gemm") and settings.get("transformer_impl") != "local"
    return bool(settings.get("moe_mlp_glu_interleave_size") and not grouped)


def architecture_from(settings: Mapping[str, Any], vocab_size: int) -> Architecture:
    """A setting that every release of Megatron saves has no default here."""
    try:
        return Architecture(
            **{name: settings[name] for name in _AS_THEY_ARE},
            num_query_groups=settings["num_query_groups"] or settings["num_attention_heads"],
            vocab_size=vocab_size,
            activation=_activation(settings),
            tied_embeddings=settings["share_embeddings_and_output_weights"],
            qkv_bias=bool(settings["add_bias_linear"] or settings.get("add_qkv_bias")),
            proj_bias=settings["add_bias_linear"],
            mlp_bias=settings["add_bias_linear"],
            qk_layernorm=bool(settings.get("qk_layernorm")),
            **_rotary(settings),
            **_window(settings),
            **_experts(settings),
        )
    except KeyError as error:
        raise DirgeoError(
            f"The saved arguments lack {error.args[0]}. Load it in Megatron 0.21 and save it again."
        ) from None


_AS_THEY_ARE = (
    *("num_layers", "hidden_size", "num_attention_heads", "kv_channels", "ffn_hidden_size"),
    *("max_position_embeddings", "layernorm_epsilon", "normalization", "position_embedding_type"),
    *("gated_linear_unit", "attention_dropout", "hidden_dropout"),
)


def _activation(settings: Mapping[str, Any]) -> str:
    if function := _target(settings.get("activation_func")):
        if (name := _ACTIVATIONS.get(str(function))) is None:
            raise DirgeoError(f"The model's activation_func is {function}, which dirgeo cannot export.")
    else:
        flags = {"squared_relu": "relu2", "swiglu": "silu", "quick_geglu": "quick_gelu"}
        name = next((activation for flag, activation in flags.items() if settings.get(flag)), "gelu")
    # Megatron's fused GELU and Transformer Engine's are the tanh form; the unfused one is exact.
    kernels = ("bias_activation_fusion", "use_te_activation_func", "use_transformer_engine_op_fuser")
    return TANH_GELU if name == "gelu" and any(map(settings.get, kernels)) else name


def _rotary(settings: Mapping[str, Any]) -> dict[str, Any]:
    if settings["position_embedding_type"] != "rope":
        return {}
    return {
        "rotary_base": settings.get("rotary_base", 10000),
        "rotary_percent": min(settings["rotary_percent"], 1.0),
        "rotary_seq_len_interpolation_factor": settings.get("rotary_seq_len_interpolation_factor"),
        "rope_scaling_factor": (
            settings.get("rope_scaling_factor", 8.0) if settings.get("use_rope_scaling") else None
        ),
    }


def _window(settings: Mapping[str, Any]) -> dict[str, Any]:
    earlier, later = settings.get("window_size") or (-1, 0)
    if later != 0:
        raise DirgeoError(
            f"The model's window_size ({earlier}, {later}) takes in later tokens, which no causal model does."
        )
    pattern, layers = settings.get("window_attn_skip_freq"), range(settings["num_layers"])
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in layers]
    windowed = tuple(layer for layer in layers if pattern is None or pattern[layer])
    return {"window_size": earlier, "window_layers": windowed} if earlier >= 0 and windowed else {}


def _experts(settings: Mapping[str, Any]) -> dict[str, Any]:
    pattern, layers = settings.get("moe_layer_freq", 1), range(settings["num_layers"])
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in layers]
    if not (settings.get("num_experts") and any(pattern)):
        return {}
    return {
        "num_experts": settings["num_experts"],
        "moe_layers": tuple(layer for layer in layers if pattern[layer]),
        "moe_ffn_hidden_size": settings.get("moe_ffn_hidden_size") or settings["ffn_hidden_size"],
        "moe_router_topk": settings["moe_router_topk"],
        "moe_router_pre_softmax": settings["moe_router_pre_softmax"],
    }
